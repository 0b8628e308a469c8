"""Takes the clock out of speculation."""

from shardline_workers.speculation.controller import DraftController, DraftingCosts, Lengths


def draft_at_any_cost(monkeypatch):
    """Has every guess checked, whatever it costs, so that no test depends on a clock."""

    def lengths(self, chances, most, drafting=0):
        counts = [min(len(own), most // len(chances)) for own in chances]
        return Lengths(counts, 2 + drafting)

    monkeypatch.setattr(DraftingCosts, "repays", lambda *_: True)
    monkeypatch.setattr(DraftController, "lengths", lengths)
    monkeypatch.setattr(DraftController, "is_open", lambda self, _: bool(self.plain_seconds))
    monkeypatch.setattr(DraftController, "is_full", lambda *_: False)
