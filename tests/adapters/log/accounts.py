"""One table of accounts, changed in the same ways on each of the three databases."""

import threading
from contextlib import closing

from tests.support.mongodb import credential, mongo
from tests.support.mysql import mysql
from tests.support.workspace import postgres


class SqlAccounts:
    def __init__(self, database, connector, resources):
        self._own, self._resources = threading.local(), resources
        self.database, self.credential, self.connector = database, database.credential, connector
        database.sql("CREATE TABLE t (_id int PRIMARY KEY, name varchar(20) NOT NULL, balance int NOT NULL)")

    def apply(self, *changes):
        """In one transaction."""
        if not hasattr(self._own, "connection"):
            self._own.connection = self._resources.enter_context(closing(self.database.connect()))
        with self._own.connection.cursor() as cursor:
            cursor.execute("BEGIN")
            for kind, *values in changes:
                statement = {
                    "insert": "INSERT INTO t (_id, name, balance) VALUES (%s, %s, %s)",
                    "rename": "UPDATE t SET name = %s WHERE _id = %s",
                    "pay": "UPDATE t SET balance = balance + %s WHERE _id = %s",
                    "move": "UPDATE t SET _id = %s WHERE _id = %s",
                    "delete": "DELETE FROM t WHERE _id = %s",
                }[kind]
                cursor.execute(statement, values)
            cursor.execute("COMMIT")

    def truncate(self):
        self.database.sql("TRUNCATE t")

    def add_column(self):
        self.database.sql("ALTER TABLE t ADD extra int DEFAULT 7")

    def rows(self):
        return self.database.sql("SELECT _id, name, balance FROM t ORDER BY 1")


class MongoAccounts:
    def __init__(self, database):
        self.credential, self.connector = credential(database), mongo("source", table="t")
        self.collection = database.create_collection("t")

    def apply(self, *changes):
        with self.collection.database.client.start_session() as session:
            session.with_transaction(lambda _: [self._change(session, *change) for change in changes])

    def _change(self, session, kind, *values):
        collection, which = self.collection, {"_id": values[-1]}
        if kind == "insert":
            collection.insert_one(dict(zip(("_id", "name", "balance"), values, strict=True)), session=session)
        elif kind in ("rename", "pay"):
            update = {"$set": {"name": values[0]}} if kind == "rename" else {"$inc": {"balance": values[0]}}
            collection.update_one(which, update, session=session)
        elif (old := collection.find_one_and_delete(which, session=session)) and kind == "move":
            collection.insert_one({**old, "_id": values[0]}, session=session)

    def truncate(self):
        self.collection.drop()
        self.collection.database.create_collection("t")

    def add_column(self):
        self.collection.update_many({}, {"$set": {"extra": 7}})

    def rows(self):
        return [(one["_id"], one["name"], one["balance"]) for one in self.collection.find(sort=[("_id", 1)])]


def open_accounts(kind, request, resources):
    if kind == "mongodb":
        return MongoAccounts(request.getfixturevalue("mongodb"))
    if kind == "mysql":
        return SqlAccounts(request.getfixturevalue("mysql_database"), mysql("source", table="t"), resources)
    return SqlAccounts(request.getfixturevalue("source"), postgres("source", table="t"), resources)
