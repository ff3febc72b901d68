"""A job's arguments as one JSON object, by parameter name, read back through their annotations.

Where JSON loses something, such as a time zone, the object begins with a line of notes. That line repeats the key of
the first argument. A JSON reader keeps the last value of a key, so one that knows no notes sees only the arguments:

    {"at":{"$notes":{"values":{"at":{"zone":"Europe/Zurich"}}}},
    "at":"2027-03-27T09:00:00+01:00"}
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from inspect import Signature
from typing import Any

import msgspec

from workhorse.arguments.annotations import Readers, to_json
from workhorse.arguments.notes import Comparison, Note
from workhorse.arguments.signatures import CallShape, Parameters, positional_names
from workhorse.arguments.sizes import MAX_BYTES, TOO_BIG, TOO_DEEP, Unfit, measure
from workhorse.model.errors import InvalidInput
from workhorse.model.options import EnqueueOptions
from workhorse.model.text import shown, unknown

_MAX_NOTE_BYTES = 10 * MAX_BYTES
_SHORT = 200  # So many arguments, with names of this length, are quick to write before their size is known.
_NOTES_LINE = re.compile(r'\{("(?:[^"\\]|\\.)*"):\{"\$notes":(.*)\},\n\1:')
_CODEC_ERRORS = (msgspec.MsgspecError, TypeError, ValueError, OverflowError)
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ArgumentsDoNotFit(InvalidInput):
    """A stored job has an argument that this code does not know, or lacks one that it requires. Nothing has run."""


class _Notes(msgspec.Struct, omit_defaults=True):
    positional: list[str] = []
    values: dict[str, Note] = {}


class ArgumentCodec:
    def __init__(self, job: str, shape: CallShape, outer: Signature, namespace: Callable[[], dict[str, Any]]) -> None:
        """`outer` is the signature of the outermost wrapper."""
        self._job = job
        self._shape = shape
        self._outer = outer
        self._namespace = functools.cache(namespace)
        self._readers = Readers(shape.signature, namespace)
        self._parameters = Parameters.of(shape)
        self._positional = positional_names(shape.signature)
        every = shape.signature.parameters.values()
        self._rest = next((p.name for p in every if p.kind is p.VAR_POSITIONAL), None if shape.is_known else "*args")
        self._only_positional = [p.name for p in every if p.kind is p.POSITIONAL_ONLY]
        self._by_keyword = shape.is_known and self._rest is None and not self._only_positional

    # --- Enqueueing

    def encode_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        if self._shape.is_known:
            values = self.name_values(args, kwargs)
            return self.encode(values, self._names_for(args, self._positional) if self._shape.is_wrapped else ())
        self._bind(self._outer, args, kwargs)
        self._measure({**kwargs, **self._by_name(args, self._positional)})
        if args and self._rest in kwargs:
            raise self._clash()
        refusals = []
        for names in self._guesses():
            names = [f"*{name}" if name in kwargs else name for name in names]
            try:
                return self.encode(self._by_name(args, names) | kwargs, self._names_for(args, names))
            except InvalidInput as error:
                refusals.append(error)
        raise refusals[0]

    def name_values(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call, by name."""
        values = dict(zip(self._positional, args, strict=False), **kwargs)
        if len(values) != len(args) + len(kwargs):
            self._bind(self._shape.signature, args, kwargs)
            if self._rest is None or self._rest in kwargs or not kwargs.keys().isdisjoint(self._only_positional):
                raise self._clash()
            values[self._rest] = tuple(args[len(self._positional) :])
        return values

    def encode(self, values: Mapping[str, Any], positional: Sequence[str] = ()) -> str:
        """Returns the arguments as JSON. Refuses one that would not reach the job as it is."""
        if type(values) is not dict:
            if not isinstance(values, Mapping):
                raise InvalidInput(f"{self._job}: arguments must be given by name, not as {shown(values)}")
            values = dict(values)
        if not self._parameters.fits(values):
            raise InvalidInput(self._misfit(values))
        try:
            if not positional and self._are_all_simple(values) and len(data := to_json(values)) <= MAX_BYTES:
                return data.decode()
        except _CODEC_ERRORS:
            pass  # The full check below names the argument at fault.
        return self._encode_and_compare(values, positional)

    def _are_all_simple(self, values: dict[str, Any]) -> bool:
        for name, value in values.items():
            if type(name) is not str or len(name) > _SHORT or not self._readers[name].is_sure_of(value):
                return False
        return len(values) < _SHORT

    def _measure(self, values: dict[str, Any]) -> set[str]:
        """Refuses what is past a limit. Returns the names of the plain JSON values."""
        room, plain = MAX_BYTES, set()
        for name, value in values.items():
            if not isinstance(name, str):
                raise InvalidInput(f"{self._job}: the name of an argument must be a text, not {shown(name)}")
            try:
                room, is_plain = measure(value, room - len(name))
            except Unfit as error:
                raise self._refusal(name, str(error)) from None
            if is_plain:
                plain.add(name)
        return plain

    def _encode_and_compare(self, values: dict[str, Any], positional: Sequence[str]) -> str:
        plain, parts, notes = self._measure(values), {}, {}
        for name, value in values.items():
            try:
                to_json(name)
                parts[name] = msgspec.Raw(to_json(value))
            except (*_CODEC_ERRORS, RecursionError) as error:
                raise self._refusal(name, f"cannot be stored as JSON: {error}") from None
        if len(data := to_json(parts)) > MAX_BYTES:
            raise self._refusal(max(parts, key=lambda name: len(parts[name])), TOO_BIG)
        for name, value in values.items():
            if note := self._note(name, value, parts[name], name in plain):
                notes[name] = note
        if not parts or not (notes or positional):
            return data.decode()
        if len(line := to_json(_Notes(list(positional), notes))) > _MAX_NOTE_BYTES:
            raise self._refusal(next(iter(notes)), TOO_BIG)
        return (b'{%b:{"$notes":%b},\n%b' % (to_json(next(iter(parts))), line, data[1:])).decode()

    def _note(self, name: str, value: Any, part: msgspec.Raw, is_plain: bool) -> Note:
        reader = self._readers[name]
        if reader.is_sure_of(value) or (is_plain and reader.gives_back(value)):
            return {}
        try:
            return Comparison(self._namespace).note(value, self._read(name, part, reader.read))
        except (Unfit, InvalidInput, RecursionError, LookupError) as error:
            if is_plain and self._shape.may_convert:
                return {"untyped": True}
            if isinstance(error, InvalidInput):
                raise
            if reader.undefined:
                advice = "import it outside `if TYPE_CHECKING:`, or define it in the module"
                raise self._refusal(name, f"needs {reader.undefined}, which is not defined here: {advice}") from None
            raise self._refusal(
                name, str(error) if isinstance(error, Unfit) else f"cannot be stored: {error}"
            ) from None

    def _guesses(self) -> Iterator[list[str]]:
        """Names for positional arguments, where a wrapper may supply the first ones or keep the first for itself."""
        yield from (self._positional[start:] for start in range(len(self._positional) + 1))
        yield ["*first", *self._positional]

    def _names_for(self, args: Sequence[Any], names: list[str]) -> list[str]:
        """What the notes list as positional. `*args` counts even if it is empty, so that keywords stay keywords."""
        has_rest = len(args) > len(names) or self._rest in self._shape.signature.parameters
        return [*names[: len(args)], self._rest] if self._rest and has_rest else names[: len(args)]

    def _by_name(self, args: Sequence[Any], names: list[str]) -> dict[str, Any]:
        values = dict(zip(names, args, strict=False))
        if len(args) > len(names) and self._rest:
            rest = args[len(names) :]
            values[self._rest] = tuple(rest) if self._rest in self._shape.signature.parameters else list(rest)
        return values

    def _bind(self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidInput(f"{self._job}: {error!s:.200}") from None

    # --- Reading what a person wrote

    def decode(self, data: str | bytes) -> dict[str, Any]:
        """A JSON object as the values that the annotations ask for."""
        return {name: self._read_written(name, part) for name, part in self._parts(data, InvalidInput).items()}

    def decode_list(self, parts: list[msgspec.Raw]) -> list[Any]:
        """Positional arguments as the values that the annotations ask for."""
        named = self.name_values(parts, {}) if self._shape.is_known else self._by_name(parts, self._positional)
        values = self.decode(to_json(named))
        rest = values.pop(self._rest or "", ())
        return [*values.values(), *rest]

    def _read_written(self, name: str, part: msgspec.Raw) -> Any:
        reader = self._readers[name]
        try:
            value = self._read(name, part, reader.read)
        except InvalidInput:
            if not self._shape.may_convert:
                raise
            return self._read(name, part, msgspec.json.decode)
        return reader.path(value) if reader.path and isinstance(value, str) else value

    # --- Running

    def call(self, function: Callable[..., Any], data: str | bytes) -> Any:
        parts = self._parts(data, ArgumentsDoNotFit)
        if ("\n" in data) if isinstance(data, str) else (10 in data):
            found = _NOTES_LINE.match(data if isinstance(data, str) else data.decode())
            if found:
                return self._call_with_notes(function, parts, found[2])
        readers, values = self._readers, {}
        for name, part in parts.items():
            values[name] = self._read(name, part, readers[name].read)
        return function(**values) if self._by_keyword else self._call_by_name(function, values)

    def _call_with_notes(self, function: Callable[..., Any], parts: dict[str, msgspec.Raw], line: str) -> Any:
        notes, values = msgspec.json.decode(line, type=_Notes), {}
        for name, part in parts.items():
            note = notes.values.get(name, {})
            values[name] = self._read(
                name, part, msgspec.json.decode if "untyped" in note else self._readers[name].read
            )
            try:
                values[name] = Comparison(self._namespace).restored(values[name], note) if note else values[name]
            except (*_CODEC_ERRORS, AttributeError, LookupError, ImportError) as error:
                raise self._refusal(name, f"cannot be made as it was enqueued: {error}") from None
        names = [name for name in notes.positional if name != self._rest]
        # If the parameters have changed their order since the enqueue, the names decide.
        if not notes.positional or (self._shape.is_known and names != self._positional[: len(names)]):
            return self._call_by_name(function, values)
        return function(*[values.pop(name) for name in names], *values.pop(self._rest or "", ()), **values)

    def _call_by_name(self, function: Callable[..., Any], values: dict[str, Any]) -> Any:
        """Calls with arguments that were given by name. They go by position if the function requires that."""
        parameters, names = self._shape.signature.parameters, []
        by_position = self._only_positional or self._rest in parameters
        if self._shape.is_known:
            names = self._positional if by_position else []
        elif by_position or not self._outer_takes(values):
            names = list(itertools.takewhile(values.__contains__, self._positional))
        args = [values.pop(name, parameters[name].default) for name in names]
        return function(*args, *values.pop(self._rest or "", ()), **values)

    def _outer_takes(self, keywords: dict[str, Any]) -> bool:
        try:
            self._outer.bind(**keywords)
        except TypeError:
            return False
        return True

    # --- What all of these share

    def _parts(self, data: str | bytes, misfit: type[InvalidInput]) -> dict[str, msgspec.Raw]:
        try:
            parts = _split(data)
        except RecursionError:
            raise InvalidInput(f"{self._job}: an argument {TOO_DEEP}") from None
        except _CODEC_ERRORS as error:
            raise InvalidInput(f"{self._job}: the arguments are not a JSON object: {error}") from None
        if not self._parameters.fits(parts):
            raise misfit(self._misfit(parts))
        return parts

    def _read(self, name: str, part: msgspec.Raw, read: Callable[[msgspec.Raw], Any]) -> Any:
        try:
            return read(part)
        except RecursionError:
            raise self._refusal(name, TOO_DEEP) from None
        except _CODEC_ERRORS as error:
            raise self._refusal(name, f"does not fit: {' '.join(str(error).split()):.500}") from None

    def _misfit(self, given: Collection[str]) -> str:
        accepted = self._parameters.accepted
        for name in () if accepted is None else (name for name in given if name not in accepted):
            if name in EnqueueOptions.__annotations__:
                return str(self._refusal(name, f"is an option: write {self._job}.options({name}=...).enqueue(...)"))
            return f"{self._job}: {unknown('argument', name, accepted or ())}"
        return str(self._refusal(min(self._parameters.required.difference(given)), "is missing"))

    def _clash(self) -> InvalidInput:
        return InvalidInput(f"{self._job}: a keyword argument has the name of a positional one")

    def _refusal(self, name: str, cause: str) -> InvalidInput:
        return InvalidInput(f"{self._job}: argument {shown(name)} {cause}")
