"""The expressions that a lambda may hold."""

import ast
import re
import warnings
from dataclasses import dataclass, field

MAX_CHARACTERS = 10_000
MAX_DEPTH = 64
PYTHON_ADVICE = " For anything that a lambda cannot do, use the `python` step."

FUNCTIONS = ("abs", "bool", "float", "int", "len", "max", "min", "round", "str")
TEXT_METHODS = (
    *("capitalize", "casefold", "lower", "swapcase", "title", "upper"),
    *("isalnum", "isalpha", "isdecimal", "isdigit", "islower", "isnumeric", "isspace", "isupper"),
    *("lstrip", "rstrip", "strip", "removeprefix", "removesuffix", "replace", "split", "rsplit", "join"),
    *("count", "endswith", "find", "rfind", "startswith", "center", "ljust", "rjust", "zfill"),
)
TIME_METHODS = ("date", "isoformat", "isoweekday", "strftime", "weekday")
ATTRIBUTES = ("year", "month", "day", "hour", "minute", "second", "days")
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_SURROGATE = re.compile("[\ud800-\udfff]")


class LambdaError(ValueError):
    """Its message quotes the lambda, and never a row."""

    def __init__(self, message: str) -> None:
        # Polars raises it again, with its query plan after a blank line.
        super().__init__(message.partition("\n\n")[0])


def unsupported(reason: str) -> LambdaError:
    return LambdaError(f"{reason}.{PYTHON_ADVICE}")


def quoted(node: ast.AST) -> str:
    try:
        text = ast.unparse(node)
    except (ValueError, RecursionError):
        return "a part of the lambda"
    return f"`{text if len(text) <= 80 else text[:77] + '...'}`"


@dataclass
class Syntax:
    row: str
    body: ast.expr
    columns: dict[ast.expr, str] = field(default_factory=dict)


def parse(text: str) -> Syntax:
    if len(text) > MAX_CHARACTERS:
        raise unsupported(f"the lambda is longer than {MAX_CHARACTERS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            # In brackets, it may run over several lines.
            tree = ast.parse(f"({text}\n)", mode="eval").body
    except (SyntaxError, ValueError) as error:
        problem = getattr(error, "msg", "it has a bad character")
        raise unsupported(f"the lambda is not valid Python: {problem}") from None
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    match tree:
        case ast.Lambda(ast.arguments([], [row], None, [], [], None, []), body):
            syntax = Syntax(row.arg, body)
            _check(body, syntax, 1)
            return syntax
    raise unsupported("expected a lambda of one argument, the row, such as `lambda r: r['price'] * 2`")


def _too_deep() -> LambdaError:
    return unsupported(f"the lambda nests deeper than {MAX_DEPTH} levels")


def _check(node: ast.expr, syntax: Syntax, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise _too_deep()
    parts = _parts(node, syntax)
    is_function = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    # These compile to nested nodes, one level for each operand.
    is_chain = is_function or isinstance(node, ast.BoolOp | ast.Compare)
    for part in parts:
        _check(part, syntax, depth + (max(len(parts) - 1, 1) if is_chain else 1))


def _parts(node: ast.expr, syntax: Syntax) -> list[ast.expr]:
    """The operands of an allowed expression."""
    match node:
        case ast.Subscript(ast.Name(syntax.row), ast.Constant(str(column))) | ast.Call(
            ast.Attribute(ast.Name(syntax.row), "get"), [ast.Constant(str(column))], []
        ):
            syntax.columns[node] = column
            return []
        case ast.Call(ast.Attribute(ast.Name(syntax.row), "get"), [ast.Constant(str(column)), default], []):
            syntax.columns[node] = column
            return [default]
        case ast.Name(name) | ast.Attribute(ast.Name(name)):
            raise unsupported(f"{quoted(node)} is not known. Read a column as {syntax.row}['name']")
        case ast.Constant(str(text)) if _SURROGATE.search(text):
            raise unsupported("the lambda has text that is not valid Unicode")
        case ast.Constant(int(number)) if number >= 2**63:
            raise unsupported("the lambda has an integer that needs more than 64 bits")
        case ast.Constant(None | str() | int() | float()):
            return []
        case ast.BinOp(left, operator, right) if isinstance(operator, _ARITHMETIC):
            return [left, right]
        case ast.UnaryOp(ast.Not() | ast.USub() | ast.UAdd(), operand):
            return [operand]
        case ast.BoolOp(_, values) | ast.JoinedStr(values):
            return values
        case ast.IfExp(test, body, orelse):
            return [body, test, orelse]
        case ast.Compare(left, operators, others):
            for symbol, other in zip(operators, others, strict=True):
                is_singleton = isinstance(other, ast.Constant) and isinstance(other.value, bool | None)
                if isinstance(symbol, ast.Is | ast.IsNot) and not is_singleton:
                    raise unsupported(f"{quoted(node)}: `is` takes only None, True or False. Use ==")
            return [left, *others]
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            return items
        case ast.Dict(keys, values) if None not in keys:
            return [*filter(None, keys), *values]
        case ast.FormattedValue(value, _, spec):
            return [value, spec] if spec else [value]
        case ast.Subscript(value, ast.Slice(lower, upper, step)):
            return [value, *filter(None, (lower, upper, step))]
        case ast.Subscript(value, index):
            return [value, index]
        case ast.Attribute(value, name) if name in ATTRIBUTES:
            return [value]
        case ast.Call(_, _, [_, *_]):
            raise unsupported(f"{quoted(node)}: give arguments by position, without names")
        case ast.Call(ast.Name(name), arguments):
            if name not in FUNCTIONS or name == syntax.row:
                raise unsupported(f"the function `{name}` is not allowed. Allowed: {', '.join(FUNCTIONS)}")
            return arguments
        case ast.Call(ast.Attribute(value, name), arguments):
            if name not in (*TEXT_METHODS, *TIME_METHODS, "get"):
                raise unsupported(f"the method `{name}` is not allowed. Text has: {', '.join(sorted(TEXT_METHODS))}")
            return [value, *arguments]
    raise unsupported(f"{quoted(node)} is not allowed in a lambda")
