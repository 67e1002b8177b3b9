"""Computes the expected decisions for a log, sharing only the engine and format with the daemon."""

from array import array

from streamlogit.daemon.replication import entries
from streamlogit.engine.engine import Engine


class Reference:
    """One uninterrupted engine. It requires integer ids and a config with a labels topic."""

    def __init__(self, settings):
        self.engine = Engine(settings)
        self.ids, self.scores = array("q"), array("d")
        self.position = self.rejected_count = 0
        self._offsets = {}
        self._request_blocks = set()

    def apply_record(self, record):
        match entries.decode_entry(record):
            case entries.Block() as block:
                self._apply_block(block)
            case entries.SetThreshold(threshold):
                self.engine.set_threshold(threshold)
        self.position += 1

    def compute_scores(self, ids, events):
        return self.engine.decide(events, explain=False).scores.tolist()

    def _apply_block(self, block):
        ranges = {offsets[:2]: offsets for offsets in block.offset_ranges}
        request_key = block.author_id, block.sequence_number
        if request_key in self._request_blocks or any(
            self._offsets.get(source, 0) != ranges[source].start for source in ranges
        ):
            self.rejected_count += 1
            return
        self._offsets |= {source: ranges[source].stop for source in ranges}
        if block.labels:
            self.engine.apply_labels(block.labels)
        if block.sequence_number:
            self._request_blocks.add(request_key)
        else:
            self.engine.set_label_watermark(block.label_watermark)
        if block.event_records:
            events = block.event_records.events
            ids = [int(events.ids.get_value(row)) for row in range(events.row_count)]
            self.scores.extend(self.compute_scores(ids, events))
            self.ids.extend(ids)
