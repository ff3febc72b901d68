"""Undoing an entry of the Log."""

from functools import partial

from workhorse.model.records import Action, Preview
from workhorse.ops.actions import UNDOABLE
from workhorse_tui.actions.bulk import Progress, Question, left_alone, run_with_progress
from workhorse_tui.actions.entries import target_of, verb_of
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import cut, span


def undo_key(console: Console, entry: Action) -> Key:
    """The bar shows it only for an entry that may be undone. On any other, it says why not."""
    actions = console.ops.actions

    def undo(progress: Progress) -> tuple[str, str]:
        result = actions.undo(entry.id, progress=progress)
        return left_alone(f"Undone: {result.summary}.", result.skipped, result.first_refusal)

    def go(preview: Preview) -> None:
        if preview.total:
            run_with_progress(console, "Undoing", preview.total, undo)
        else:
            console.perform(lambda: undo(lambda _: None)[0])

    def ask() -> None:
        what = span(cut(f"{verb_of(entry)} {target_of(entry)}", 200), "accent")
        detail = f" ({cut(entry.detail, 100)})" if entry.detail else ""
        subject = [what, span(f"{detail}, by {entry.actor} at {console.vitals.instant(entry.at)}")]
        look = partial(actions.preview_undo, entry.id)
        Question(console, f"Undo this {verb_of(entry)}?", "undo", subject, "", look, go, is_about_jobs=False).ask()

    return Key("u", "undo", ask, writes=True, in_bar=entry.action in UNDOABLE and not entry.undone_by)
