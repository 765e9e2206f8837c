"""Random lambdas give what Python gives, row by row, and random text is compiled or refused."""

import ast
import math
import os
import random
import re
import struct
import warnings
from collections import Counter
from datetime import date

import polars as pl
import pytest

from openetl_dagster.transforms.lambdas import LambdaError, bind_lambda

ROUNDS = int(os.environ.get("OPENETL_TEST_ROUNDS", "1"))
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 10, 25, -35, 64, 1000, 2**31, 2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 2.675, 0.125, 1.005, -0.001, 0.1, 3.0, -7.25, 1e-5, 1e-4, 1e15, 1e16]
FLOATS += [2.0**53, 2.0**63, -(2.0**63), 1e308, 5e-324, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "a", "abc", "A b  c", "a,b,,c", "$1.50", "12", "-7", "+3", " 42 ", "1_000", "1e3", ".5", "nan", "007"]
TEXTS += [
    "they're x1y",
    "ßİ ŉΣ",
    "ΑΣ",
    "ǆ",
    "\x1ca\x85",
    "\xa0é\u3000",
    "١٢",
    "²",
    "😀a",
    "a\nb\n",
    "9" * 19,
    "a.b*",
    "\0",
]
DATES = [date(2024, 2, 29), date(1969, 12, 31), date(2023, 1, 1), date(987, 6, 5)]
COLUMNS = {
    "I": (pl.Int64, INTEGERS),
    "F": (pl.Float64, FLOATS),
    "S": (pl.String, TEXTS),
    "B": (pl.Boolean, [True, False]),
    "D": (pl.Date, DATES),
}
# Capitals in angle brackets are rules. N is any number, X anything, and i, s and p are written out.
GRAMMAR = {
    "I": "<I> + <I> | <I> - <I> | <I> * <I> | <I> // <I> | <I> % <I> | <I> ** <p> | <B> + <B> | -<I> | abs(<I>) | "
    "+<B> | "
    "int(<N>) | int(<S>) | round(<N>) | round(<I>, <i>) | len(<S>) | len(<L>) | <S>.find(<s>) | <S>.rfind(<S>) | "
    "<S>.count(<s>) | min(<I>, <I>) | <I> if <X> else <I> | <I> or <I> | <D>.year | <D>.day | <D>.weekday() | "
    "<D>.isoweekday() | (<D> - <D>).days | {'a': 1, '': 2, None: 4}.get(<S>, <I>) | {1: 5, 0: 6}[<N>]",
    "F": "<N> + <F> | <F> - <N> | <N> * <F> | <N> / <N> | <F> // <N> | <N> % <F> | <F> ** <N> | <I> ** -2 | -<F> | "
    "abs(<F>) | float(<N>) | float(<S>) | round(<F>, <i>) | round(<F>, 2) | max(<F>, <F>, <F>) | <F> and <F>",
    "N": "<I> | <F> | <B> | <N> if <X> else <N> | max(<N>, <N>) | min([<N>, <N>]) | <N> or <N> | <N> * <N> | <N> % <N>",
    "S": "<S> + <S> | <S> * <i> | str(<X>) | str(<N>) | <S>.upper() | <S>.lower() | <S>.title() | <S>.capitalize() | "
    "<S>.casefold() | <S>.swapcase() | <S>.strip() | <S>.lstrip() | <S>.rstrip(<s>) | <S>.strip(<s>) | "
    "<S>.replace(<s>, <s>) | <S>.replace(<s>, <S>, <i>) | <S>.removeprefix(<s>) | <S>.removesuffix(<s>) | "
    "<S>.zfill(<i>) | <S>.ljust(<i>, 'é') | <S>.rjust(<i>) | <S>.center(<i>) | <S>[<I>] | <S>[<i>] | <S>[<i>:<i>] | "
    "<S>[<i>:] | <S>[:<i>] | <S>[<I>:<I>] | <S>[:<I>] | <S>[::-1] | <L>[<i>] | <L>[<I>] | <s>.join(<L>) | "
    "<s>.join([<S>, <S>]) | <S> if <X> else <S> | <S> or <S> | max(<S>, <S>) | <D>.isoformat() | "
    "<D>.strftime('%d/%m') | "
    'f"{<x>}-{<x>!r}" | f"{<n>:.2f}" | f"{<n>:.0f}" | f"{<n>:,.1f}" | f"{<n>:+.3e}" | f"{<n>:>8}" | f"{<n>:.1%}" | '
    "f\"{r['i1']:05d}\" | f\"{r['i2']:03}{{}}\" | f\"{r['s1']:*^7.3}\" | f\"{r['b1']!s:6}\"",
    "L": "<S>.split() | <S>.split(',') | <S>.split(' ') | <S>.split('b', 1) | <S>.rsplit(None, 1) | <L>[<i>:] | "
    "<L>[<i>:<i>] | <L>[<I>:<I>]",
    "B": "<N> < <N> | <N> >= <N> | <N> == <N> | <X> == <X> | <X> != <X> | <S> <= <S> | <D> > <D> | <N> < <N> <= <N> | "
    "<I> == <I> != <I> | not <X> | bool(<X>) | <X> is None | <X> is not None | <X> is True | <B> and <B> | "
    "<B> or <B> | "
    "<S> in <S> | <S> not in <L> | <s> in <L> | <X> in (<i>, <i>) | <X> not in [<s>, None] | <X> in (<I>, <S>, 1.5) | "
    "<S>.startswith(<s>) | <S>.endswith((<s>, <s>)) | <S>.endswith(<S>) | <S>.isdigit() | <S>.isalpha() | "
    "<S>.isalnum() | <S>.isspace() | <S>.islower() | <S>.isupper() | <S>.isnumeric()",
    "D": "max(<D>, <D>) | <D> if <X> else <D>",
    "X": "<N> | <S> | <B> | <D> | <L> | <X> and <X> | <X> or <X> | <X> if <B> else None",
    "i": "0 | 1 | 2 | 3 | 5 | -1 | -2 | -4",
    "p": "0 | 1 | 2 | 3 | 19 | 63",
    "s": "'' | 'a' | 'b' | ',' | ' ' | '$0' | '.' | 'é' | 'ab'",
    "n": "r['i1'] | r['f1'] | r['f2'] | r['b1'] | r['f1'] / 8 | max(r['f2'], 0)",
    "x": "<n> | r['s1'] | r['d1'] | r['s2'].split()",
}
LEAVES = {"I": "<i>", "F": "0.1", "S": "<s>", "B": "True", "D": "r['d1']"}


def grow(rule, depth, rng):
    if rule.isupper() and depth <= 0:
        rule = {"N": rng.choice("IF"), "X": rng.choice("IFSB")}.get(rule, rule)
        if rule == "L":
            return "r['s1'].split(' ')"
        template = LEAVES[rule] if rng.random() < 0.2 else f"r['{rule.lower()}{rng.choice('12')}']"
    else:
        template = rng.choice(GRAMMAR[rule].split(" | "))
    return re.sub(r"<(\w)>", lambda found: f"({grow(found[1], depth - rng.choice((1, 1, 2)), rng)})", template)


def random_frame(rng, height):
    def values(choices):
        return [None if rng.random() < 0.08 else rng.choice(choices) for _ in range(height)]

    return pl.DataFrame(
        pl.Series(f"{kind.lower()}{n}", values(choices), type_)
        for kind, (type_, choices) in COLUMNS.items()
        for n in "12"
    )


class Within64Bits(ast.NodeTransformer):
    """The stated differences: an integer past 64 bits and a complex number are errors."""

    @staticmethod
    def checked(value):
        if isinstance(value, complex) or (type(value) is int and not -(2**63) <= value < 2**63):
            raise OverflowError
        return value

    def wrap(self, node):
        return ast.Call(ast.Name("checked", ast.Load()), [self.generic_visit(node)], [])

    visit_BinOp = visit_UnaryOp = visit_Call = wrap


def in_python(text):
    tree = ast.fix_missing_locations(Within64Bits().visit(ast.parse(text, mode="eval")))
    with warnings.catch_warnings(action="ignore"):
        return eval(compile(tree, "lambda", "eval"), {"checked": Within64Bits.checked})


def compare(text, frame, seen):
    function, python = bind_lambda(text, frame.schema), in_python(text)
    values, failures = function.evaluate(frame)
    assert values.dtype == function.dtype
    reasons = {row: reason for mask, reason in reversed(failures) for row in mask.arg_true()}
    for index, (row, value) in enumerate(zip(frame.iter_rows(named=True), values.to_list(), strict=True)):
        try:
            expected = python(row)
        except (TypeError, AttributeError):
            assert None in row.values(), (text, row)
            seen["None"] += 1
            continue
        except (ArithmeticError, ValueError, LookupError):
            # A dict gives None for None, like all else.
            assert index in reasons or "6}[" in text, (text, row, value)
            seen["errors"] += 1
            continue
        if isinstance(expected, int) and function.dtype.is_numeric():
            widened = float(expected) if function.dtype == pl.Float64 else int(expected)
            if widened != expected:
                assert "too large for a float" in reasons[index]
                continue
            expected = widened
        assert (repr(value), reasons.get(index)) == (repr(expected), None), (text, row)
        seen["values"] += 1


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_lambdas_give_the_results_and_errors_of_python(seed):
    rng, seen = random.Random(seed), Counter()
    frame = random_frame(rng, 120)
    each_form = [
        re.sub(r"<(\w)>", lambda found: f"({grow(found[1], 0, rng)})", form)
        for rule in "IFNSLBD"
        for form in GRAMMAR[rule].split(" | ") * 2
    ]
    for body in each_form + [grow(rng.choice("IFNSSB"), rng.choice((2, 3, 4)), rng) for _ in range(400)]:
        compare(f"lambda r: {body}", frame, seen)
    assert seen["values"] > 50_000
    assert seen["errors"] > 2_000


@pytest.mark.parametrize(
    "body",
    [
        *("str(X)", "round(X)", "round(X, 1)", "round(X, 2)", "round(X, 11)", 'f"{X:.2f}"', 'f"{X:.0f}"'),
        *("X / 3", "X // 0.1", "X % -0.3", "abs(X) ** 0.37", "int(X)", "float(str(X))"),
    ],
)
def test_floats_agree_to_the_last_bit(body):
    rng, seen = random.Random(body), Counter()
    values = [rng.randrange(-(10**7), 10**7) / 1000 for _ in range(1500 * ROUNDS)]
    values += [(rng.randrange(10 ** rng.randrange(1, 17)) + 0.5) / 10 ** rng.choice((0, 1, 2, 11)) for _ in values]
    values += [struct.unpack("d", rng.randbytes(8))[0] for _ in range(500)]
    compare("lambda r: " + body.replace("X", "r['x']"), pl.DataFrame({"x": values}), seen)
    assert seen["values"] > 3000


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_damaged_text_is_compiled_or_refused_and_never_crashes(seed):
    rng, seen = random.Random(seed), Counter()
    frame = random_frame(rng, 6)
    scraps = [*"()[]{}'\",.:*-\\\n\0\ud800#", "r", "None", "lambda", " for x in ", "**", ":=", "1e999", "9" * 18, "..."]
    scraps += [" if ", " in ", " is ", ".__class__", "b''", "1j", "await ", "=", "f'{", ".get(", "-9999999999", "True"]
    for _ in range(2500):
        tokens = re.findall(r"\w+|\W", f"lambda r: {grow('X', 2, rng)}")
        for _ in range(rng.choice((1, 1, 2))):
            at = rng.randrange(len(tokens))
            tokens[at : at + rng.choice((0, 1))] = [rng.choice(rng.choice((scraps, tokens)))]
        # Operands of the wrong type are as likely as broken syntax.
        form = rng.choice(GRAMMAR[rng.choice("IFSLB")].split(" | "))
        mistyped = re.sub(r"<\w>", lambda _: f"({rng.choice([grow('X', 1, rng), *scraps[-2:], 'None', '2'])})", form)
        try:
            bind_lambda(rng.choice(("".join(tokens), f"lambda r: {mistyped}")), frame.schema).evaluate(frame)
            seen["compiled"] += 1
        except LambdaError:
            seen["refused"] += 1
    assert min(seen["compiled"], seen["refused"]) > 300
