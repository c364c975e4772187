"""A journal in memory, holding encoded records as the real one does."""

import msgspec

from rollpool_broker.effects import Write
from rollpool_broker.records import JobRecord, Record, RunRecord

_decode = msgspec.msgpack.Decoder(Record).decode


class ModelJournal:
    def __init__(self):
        self.rows = {}

    def apply(self, change):
        if isinstance(change, Write):
            rank = {RunRecord: 0, JobRecord: 1}.get(type(change.record), 2)
            self.rows[rank, change.owner, change.part] = msgspec.msgpack.encode(change.record)
        else:
            self.rows = {key: row for key, row in self.rows.items() if key[1] != change.owner}

    def read(self):
        return [(key[1], _decode(row)) for key, row in sorted(self.rows.items())]
