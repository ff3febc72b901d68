"""Telling apart the applications that share a database."""

import msgspec


class Application(msgspec.Struct, frozen=True):
    """Who declares a schedule or a queue rule."""

    name: str | None = None
    job_names: frozenset[str] = frozenset()  # Its commands count, and the built-in jobs do not.

    def is_release_of(self, earlier: "Application", *, removed: int = 0) -> bool:
        """Returns whether this is `earlier`, perhaps in another release.

        A name decides if `earlier` has one. Otherwise they must share most of the job names of each, apart from
        `removed` names that only `earlier` has. So an application keeps what it declared when it is given a name.
        """
        if earlier.name is not None:
            return self.name == earlier.name
        shared = len(self.job_names & earlier.job_names)
        return 2 * shared > max(len(self.job_names), len(earlier.job_names) - removed)

    def as_stored(self) -> "Application":
        """Returns only what a later release needs in order to recognise it: its name, or else its job names."""
        return self if self.name is None else Application(self.name)

    def joining(self, owners: list["Application"]) -> list["Application"]:
        """Returns the owners of a rule once this application has declared it too.

        An application with no name replaces every other owner with no name, since such an owner may be an earlier
        release of it whose jobs had other names.
        """
        others = (one for one in owners if not self.is_release_of(one) and (self.name or one.name))
        return [*others, self.as_stored()]
