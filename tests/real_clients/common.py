"""What the tests ask of the model. It is tiny, so each schema leaves it just one answer."""

import contextlib
import sqlite3
import uuid
from typing import Literal

from pydantic import BaseModel, ConfigDict

from clients import add_key
from ggufs import engine_source
from harness import ROOT

INSTALLED = ROOT / "target/clients"
STORE = INSTALLED / "store"
# A name that no client knows.
PROD = "prod"
SYSTEM = "Answer in one short sentence."
ASK = "What is the capital of France?"
# llama-server lets any text precede a forced call, and the model would never come to the call.
ASK_FOR_CALL = "Return a <tool_call> for the capital of France."
# Left to itself the model would not say Oslo, nor ask for the weather.
ARGUMENTS = {"city": "Oslo"}
REPORT = "It is sunny in Oslo."
MAX_TOKENS = 100


class Place(BaseModel):
    """A city."""

    model_config = ConfigDict(extra="forbid")
    city: Literal["Oslo"]


def capital(country: Literal["France"]) -> str:
    """Gives the capital of a country."""
    return "Paris"


def weather(city: Literal["Oslo"]) -> str:
    """Gives the weather in a city."""
    return REPORT


def serve(home, template, *flags):
    """The test model's own template knows no tools."""
    text = (engine_source() / "models/templates" / template).read_text()
    return home.serve(PROD, "--", "--temp", "0", "--chat-template", text, *flags)


class Caller:
    """A new key, and what the ledger holds for it."""

    def __init__(self, server):
        self.home, self.url, self.name = server.home, server.url, uuid.uuid4().hex
        self.key = add_key(self.home, self.name)

    def rows(self):
        with contextlib.closing(sqlite3.connect(self.home.path / "ledger.sqlite")) as ledger:
            ledger.row_factory = sqlite3.Row
            query = "SELECT * FROM requests WHERE client = ? ORDER BY started"
            return [dict(row) for row in ledger.execute(query, [self.name])]

    def answered(self, route, count):
        """The input and output tokens of its requests, of which there must be that many."""
        rows = self.rows()
        assert [(row["route"], row["outcome"]) for row in rows] == [(route, "ok")] * count
        assert all(row["input_tokens"] and row["output_tokens"] for row in rows)
        return [(row["input_tokens"], row["output_tokens"]) for row in rows]
