"""Outputs for a model to reach. Each has the rows that are right, and one flow that gives them.

The tasks and their expected rows are model-labelled. A column is written `name: type: description`.
"""

from dataclasses import dataclass
from datetime import date

INPUTS = {
    "loans": (
        [
            "loan_id: integer",
            "member_id: integer",
            "isbn: string",
            "lent_on: date",
            "days: integer: Days until the book came back. Empty while it is out",
            "fee: string: The late fee, as in €1.50",
        ],
        "1,10,A1,2025-01-05,14,€0.00\n2,11,B2,2025-01-20,30,€4.50\n3,10,C3,2025-02-02,,€0.00\n"
        "4,12,A1,2025-02-14,21,€1.25\n5,99,B2,2025-03-01,7,€0.00\n",
    ),
    "members": (
        [
            "member_id: integer",
            "first_name: string",
            "last_name: string",
            "email: string: As typed, in any case",
            "joined: string: Day/month/year, as in 31/12/2020",
            "contact_by: string: email or phone",
            "phone: string",
        ],
        "10,Ines,Moreau,Ines@Post.example,03/04/2021,email,555-01\n11,Kofi,Asante,KOFI@mail.example,25/12/2019,phone,555-02\n"
        "12,Yuki,Mori,yuki@post.example,01/02/2024,email,555-03\n13,Lena,Vogt,lena@mail.example,09/09/2022,phone,555-04\n",
    ),
    "books": (
        ["isbn: string", "title: string", "genre: string", "price: float", "copies: integer"],
        "A1,Salt Roads,novel,12.5,4\nB2,Tides,science,30.0,2\nC3,Low Light,novel,8.25,3\n",
    ),
    "donated_books": (["isbn: string", "title: string"], "D4,Moss\nE5,Harbour\n"),
    "visits": (
        ["branch: string", "spring: integer: Visitors", "autumn: integer: Visitors"],
        "North,120,90\nSouth,75,80\n",
    ),
    "stock": (
        ["isbn: string", "place: string: shelf or store", "count: integer"],
        "A1,shelf,3\nA1,store,1\nB2,store,2\nB2,shelf,0\n",
    ),
}


@dataclass(frozen=True)
class Task:
    name: str
    # The first is the source of the reference flow. A model gets them in alphabetical order.
    inputs: list[str]
    description: str
    columns: list[str]
    expected: list[tuple]
    reference: list[dict]
    is_ordered: bool = False


def step(operation_type, **keys):
    return {"operation_type": operation_type, **keys}


def compute(column, body):
    return step("application", function_str=f"lambda r: {body}", output_column=column)


def join(right, key, *columns):
    return step("bind", right_file_path=right, left_on=[key], right_on=[key], columns_to_add=list(columns))


def total(group, function, column, output):
    aggregation = {"function": function, "input_column": column, "output_column": output}
    return step("aggregate", group_by=[group], aggregations=[aggregation])


FEE = compute("amount", "float(r['fee'][1:])")
TASKS = [
    Task(
        "choose_columns",
        ["books", "members"],
        "One row for each book",
        ["title: string", "genre: string"],
        [("Salt Roads", "novel"), ("Tides", "science"), ("Low Light", "novel")],
        [],
    ),
    Task(
        "rename",
        ["books"],
        "One row for each book",
        ["name: string: The title"],
        [("Salt Roads",), ("Tides",), ("Low Light",)],
        [step("equality", input_column="title", output_column="name")],
    ),
    Task(
        "constant",
        ["books"],
        "One row for each book",
        ["isbn: string", "currency: string: Always EUR"],
        [("A1", "EUR"), ("B2", "EUR"), ("C3", "EUR")],
        [step("assignation", value="EUR", output_column="currency")],
    ),
    Task(
        "full_name",
        ["members"],
        "One row for each member",
        ["name: string: First name, a space, last name"],
        [("Ines Moreau",), ("Kofi Asante",), ("Yuki Mori",), ("Lena Vogt",)],
        [step("concatenation", input_columns=["first_name", "last_name"], separator=" ", output_column="name")],
    ),
    Task(
        "multiply",
        ["books"],
        "One row for each book",
        ["isbn: string", "worth: float: What all its copies cost"],
        [("A1", 50.0), ("B2", 60.0), ("C3", 24.75)],
        [step("arithmetic", input_columns=["price", "copies"], operator="*", output_column="worth")],
    ),
    Task(
        "threshold",
        ["books"],
        "One row for each book",
        ["isbn: string", "is_dear: boolean: The price is 12.50 or more"],
        [("A1", True), ("B2", True), ("C3", False)],
        [step("comparison", input_column="price", operator=">=", value=12.5, output_column="is_dear")],
    ),
    Task(
        "parse_money",
        ["loans"],
        "One row for each loan",
        ["loan_id: integer", "amount: float: The late fee as a number"],
        [(1, 0.0), (2, 4.5), (3, 0.0), (4, 1.25), (5, 0.0)],
        [FEE],
    ),
    Task(
        "parse_date",
        ["members"],
        "One row for each member",
        ["member_id: integer", "joined: date"],
        [(10, date(2021, 4, 3)), (11, date(2019, 12, 25)), (12, date(2024, 2, 1)), (13, date(2022, 9, 9))],
        [step("casting", input_column="joined", target_type="date", format="%d/%m/%Y", output_column="joined")],
    ),
    Task(
        "email_domain",
        ["members"],
        "One row for each member",
        ["member_id: integer", "domain: string: What follows the @ of the email, in lower case"],
        [(10, "post.example"), (11, "mail.example"), (12, "post.example"), (13, "mail.example")],
        [compute("domain", "r['email'].split('@')[1].lower()")],
    ),
    Task(
        "switch",
        ["members"],
        "One row for each member",
        ["contact: string: The email or the phone number, whichever the member prefers, unchanged"],
        [("Ines@Post.example",), ("555-02",), ("yuki@post.example",), ("555-04",)],
        [
            step(
                "switching",
                switch_column="contact_by",
                mapping=[{"value": "email", "column": "email"}],
                default_column="phone",
                output_column="contact",
            )
        ],
    ),
    Task(
        "bands_with_nulls",
        ["loans"],
        "One row for each loan",
        ["loan_id: integer", "status: string: out if the book is not back, late after more than 21 days, else fine"],
        [(1, "fine"), (2, "late"), (3, "out"), (4, "fine"), (5, "fine")],
        [compute("status", "'out' if r['days'] is None else 'late' if r['days'] > 21 else 'fine'")],
    ),
    Task(
        "filter_and_sort",
        ["loans"],
        "The loans that took 14 days or more, the longest first",
        ["loan_id: integer", "days: integer"],
        [(2, 30), (4, 21), (1, 14)],
        [step("filter", input_column="days", operator=">=", value=14), step("sort", by=["days"], descending=True)],
        is_ordered=True,
    ),
    Task(
        "two_joins",
        ["loans", "books", "members"],
        "One row for each loan, also where the member is unknown",
        ["loan_id: integer", "title: string", "last_name: string"],
        [
            (1, "Salt Roads", "Moreau"),
            (2, "Tides", "Asante"),
            (3, "Low Light", "Moreau"),
            (4, "Salt Roads", "Mori"),
            (5, "Tides", None),
        ],
        [join("books", "isbn", "title"), join("members", "member_id", "last_name")],
    ),
    Task(
        "never_borrowed",
        ["members", "loans"],
        "The members who have never had a loan",
        ["last_name: string"],
        [("Vogt",)],
        [join("loans", "member_id", "loan_id"), step("filter", function_str="lambda r: r['loan_id'] is None")],
    ),
    Task(
        "count_by_month",
        ["loans"],
        "One row for each month with loans",
        ["month: string: As in 2025-01", "loans: positive integer: How many"],
        [("2025-01", 2), ("2025-02", 2), ("2025-03", 1)],
        [compute("month", "r['lent_on'].strftime('%Y-%m')"), total("month", "count", None, "loans")],
    ),
    Task(
        "join_and_total",
        ["loans", "books", "members"],
        "One row for each genre",
        ["genre: string", "fees: float: The sum of the late fees"],
        [("novel", 1.25), ("science", 4.5)],
        [FEE, join("books", "isbn", "genre"), total("genre", "sum", "amount", "fees")],
    ),
    Task(
        "unpivot",
        ["visits"],
        "One row for each branch and season",
        ["branch: string", "season: string: spring or autumn", "visitors: integer"],
        [("North", "spring", 120), ("North", "autumn", 90), ("South", "spring", 75), ("South", "autumn", 80)],
        [
            step(
                "fold",
                id_columns=["branch"],
                value_columns=["spring", "autumn"],
                key_column_name="season",
                value_column_name="visitors",
            )
        ],
    ),
    Task(
        "pivot",
        ["stock"],
        "One row for each book",
        ["isbn: string", "shelf: integer: The count there", "store: integer: The count there"],
        [("A1", 3, 1), ("B2", 0, 2)],
        [step("unfold", index_columns=["isbn"], key_column="place", value_column="count", keys=["shelf", "store"])],
    ),
    Task(
        "union",
        ["books", "donated_books"],
        "All books, bought or donated",
        ["title: string"],
        [("Salt Roads",), ("Tides",), ("Low Light",), ("Moss",), ("Harbour",)],
        [step("union", right_file_path="donated_books")],
    ),
]
