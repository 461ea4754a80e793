"""Choosing the marks by which a purge recognises its samples in every version, and in later builds.

A mark is a hash of some of a sample's content. The *picked* samples are those that the user named. Where the marks may
take another sample too, or miss a picked one, there is a *doubt*, and the user must decide.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from nra_reader.errors import UsageError
from nra_reader.format.records import Label
from nra_writer.pipeline.erased import is_position, place_hash
from nra_writer.pipeline.marks import (
    LONGEST_SCALAR,
    Content,
    Mark,
    Matcher,
    Part,
    all_parts,
    content_of,
    fields_mark,
    renamed_mark,
    values_mark,
)
from nra_writer.publish.catalogue.erasures import PurgedContent, samples_that_may_match
from nra_writer.publish.catalogue.provenance import normalizes
from nra_writer.publish.upkeep import traits
from nra_writer.publish.upkeep.picking import PickedSample, samples_at
from nra_writer.publish.upkeep.purge_result import some_of
from nra_writer.publish.upkeep.search import Version
from nra_writer.publish.upkeep.whole_recordings import with_whole_recordings

# What becomes of samples that are in doubt: the purge is refused, or they stay, or they are erased too.
InDoubt = Literal["refuse", "keep", "erase"]
# What tells two samples apart: their values, and a row's label.
_Identity = tuple[frozenset[tuple[str, bytes]], Label]
# For each mark, the key of one sample of each identity that matches it.
_Matches = dict[Mark, dict[_Identity, str]]

# A search keeps at most this many matches of a mark, besides one for each picked sample.
_MOST_OTHERS = 100
# Each round takes in the samples that are similar to those of the round before.
_ROUNDS = 4


class _Doubt(NamedTuple):
    """A case in which it is unclear whether, or where, `version` holds the picked `sample`."""

    sample: PickedSample
    version: Version
    # The reason, as words that follow the version's path in the refusal.
    why: str
    # The keys of the version's samples that may be the picked one.
    candidates: list[str]
    # Whether the marks would take the candidates, even with `--exact`.
    is_inseparable: bool = False


def purged_content(picked: Sequence[PickedSample], versions: Sequence[Version], in_doubt: InDoubt) -> PurgedContent:
    """Return the marks and hashes by which the picked samples are recognised, tested against all `versions`.

    Raise UsageError where it cannot be decided which samples are the picked ones. With `in_doubt="erase"`, the doubtful
    samples are picked too, and the marks are chosen again. With "keep", only exact matches are marked.
    """
    for sample in picked:
        _require_own_content(sample, in_doubt)
    distinct_versions: dict[str, Version] = {}
    for version in versions:
        distinct_versions.setdefault(version.info.identity, version)
    picked = with_whole_recordings(picked, may_add=in_doubt == "erase", exact=in_doubt == "keep")
    for _ in range(_ROUNDS):
        marking = _Marking(picked, list(distinct_versions.values()), exact=in_doubt == "keep")
        doubts = list(marking.doubts())
        if not doubts:
            conversions = dict.fromkeys(_conversion_of(sample.version) for sample in picked)
            return PurgedContent(tuple(sorted(marking.marks())), tuple(conversions), tuple(sorted(_places_of(picked))))
        if in_doubt != "erase":
            break
        similar_samples = [sample for doubt in doubts for sample in _candidates_of(doubt)]
        if not similar_samples:
            break
        picked += similar_samples
    raise _refusal(doubts[0])


class _Marking:
    """The candidate marks of the picked samples, with the samples that match each mark in each version."""

    def __init__(self, picked: Sequence[PickedSample], versions: Sequence[Version], *, exact: bool) -> None:
        """Take the marks of each picked sample, and search every version for them.

        With `exact`, only marks of a sample's whole content are taken.
        """
        self._picked = picked
        self._versions = versions
        self._exact = exact
        self._picked_identities = {_identity(sample.content, sample.label) for sample in picked}
        # The next four map each mark to the picked samples that it was taken from.
        # A firm mark is always recorded, so it is a doubt if another sample matches it.
        self._firm: dict[Mark, list[PickedSample]] = defaultdict(list)
        # An optional mark is given up if another sample matches it.
        self._optional: dict[Mark, list[PickedSample]] = defaultdict(list)
        # A single value is never recorded. It only finds the samples that may be edits of a picked one.
        self._single_values: dict[Mark, list[PickedSample]] = defaultdict(list)
        # The long lines of the picked samples' texts.
        self._lines: dict[Mark, list[PickedSample]] = defaultdict(list)
        # The substantial texts of each picked sample, by the sample's `id`.
        self._texts: dict[int, list[Part]] = {}
        sources = {sample.version.path: sample.version for sample in picked}
        constants: dict[str, set[bytes]] = {}
        for path, version in sources.items():
            constants[path] = set() if exact else traits.constants_in(version)
        for sample in picked:
            self._add_marks_of(sample, constants[sample.version.path])
        matcher = Matcher([*self._firm, *self._optional, *self._single_values, *self._lines])
        # By each version's identity: the samples that match a mark, and those that have its value as a line of text.
        self._matches: dict[str, _Matches] = {}
        self._quotes: dict[str, _Matches] = {}
        for version in versions:
            identity = version.info.identity
            self._matches[identity], self._quotes[identity] = _search(version, matcher, len(picked) + _MOST_OTHERS)
        # The optional marks that no other sample matches, in any version.
        self._unambiguous = {
            mark: samples
            for mark, samples in self._optional.items()
            if not any(self._wrong_matches(version, mark, samples) for version in versions)
        }

    def marks(self) -> set[Mark]:
        """Return the marks to record: every firm one, and each line or optional mark that no other sample matches."""
        marks = set(self._firm)
        for line_mark in self._lines:
            if not any(self._others_with_line(version, line_mark) for version in self._versions):
                marks.add(line_mark)
        for mark, samples in self._unambiguous.items():
            marks.update(replace(mark, lacking=_excluded_fields(mark, sample)) for sample in samples)
        return marks

    def doubts(self) -> Iterator[_Doubt]:
        """Yield each case where a firm mark also fits unpicked samples, or where a version may hide a picked one."""
        for version in self._versions:
            for mark, samples in self._firm.items():
                other_keys = self._wrong_matches(version, mark, samples)
                quoting_keys = self._unpicked(self._quotes[version.info.identity].get(mark, {}))
                if other_keys:
                    why = "has samples that share its content, but differ in a field or in the label"
                    yield _Doubt(samples[0], version, why, other_keys, is_inseparable=mark.kind != "values")
                elif quoting_keys:
                    yield _Doubt(samples[0], version, "has its text as a line of other samples", quoting_keys)
            if not self._exact:
                yield from self._doubts_where_missing(version)

    def _add_marks_of(self, sample: PickedSample, constants: Collection[bytes]) -> None:
        """Add a picked sample's candidate marks: of its whole content, and of the parts that may outlast an edit.

        `constants` are the digests of texts that most samples share, and that therefore identify none.
        """
        content = sample.content
        fields = sample.version.fields
        self._firm[fields_mark(content, fields)].append(sample)
        self._firm[renamed_mark(content, fields)].append(sample)
        if self._exact:
            return
        main = traits.main_parts(content, constants)
        if main:
            self._firm[values_mark(main)].append(sample)
        distinctive = [part for part in traits.distinctive_parts(content, main) if part.digest not in constants]
        texts = self._texts[id(sample)] = traits.plain_texts(content, constants)
        # This mark finds the sample when its texts move to other lists or dicts, as a chat's messages may.
        if texts != main and sum(text.size for text in texts) >= traits.LONG_VALUE:
            self._optional[values_mark(texts)].append(sample)
        # This mark finds the sample when its arrays are computed anew.
        other_values = traits.beside_arrays(content)
        if distinctive and other_values:
            self._optional[values_mark(other_values)].append(sample)
        for part in (*distinctive, *texts):
            self._single_values[values_mark([part])].append(sample)
        for line in traits.long_lines(main):
            self._lines[values_mark([line])].append(sample)
        for parts in traits.sufficient_choices(distinctive, main):
            self._optional[values_mark(parts)].append(sample)
        for subset in traits.fewer_fields(content, fields, self._versions, main):
            self._optional[fields_mark(content, subset)].append(sample)

    def _doubts_where_missing(self, version: Version) -> Iterator[_Doubt]:
        """Yield a doubt for each picked sample that no mark finds in a version that may hold it in another form."""
        found_keys = {
            sample.named_key for sample in self._picked if sample.version.info.identity == version.info.identity
        }
        for mark, matches in self._matches[version.info.identity].items():
            if not _is_in_doubt(mark, matches):
                found_keys.update(sample.named_key for sample in self._firm.get(mark, []))
            for sample in self._unambiguous.get(mark, []):
                # A mark of some fields finds the sample only in a match that has none of the sample's other fields.
                if any(dict(values).keys().isdisjoint(_excluded_fields(mark, sample)) for values, _ in matches):
                    found_keys.add(sample.named_key)
        missing_samples = [sample for sample in self._picked if sample.named_key not in found_keys]
        stable_keys = [sample.key for sample in missing_samples if not is_position(sample.key)]
        namesakes = {sample.key: sample for sample in samples_at(version, list(dict.fromkeys(stable_keys)))}
        for sample in missing_samples:
            doubt = self._doubt_about(sample, version, namesakes.get(sample.key))
            if doubt:
                yield doubt

    def _doubt_about(self, sample: PickedSample, version: Version, namesake: PickedSample | None) -> _Doubt | None:
        """Return why a version in which no mark finds the sample may hold it all the same, or None if nothing says so.

        `namesake` is the sample that the version has under the picked sample's key, if any.
        """
        content = sample.content
        fields = sample.version.fields
        conversions = {sample.version.conversion, version.conversion}
        under_its_key = [namesake.key] if namesake else []
        relatives = self._relatives(sample, version)
        if relatives:
            return _Doubt(sample, version, "has samples with some of its own values", relatives)
        for mark in (fields_mark(content, fields & version.fields), renamed_mark(content, fields)):
            keys = list(self._matching(version, mark).values())
            if keys:
                return _Doubt(sample, version, "has other fields, which do not tell it from other samples", keys)
        if len(conversions) > 1 and None not in conversions:
            return _Doubt(sample, version, "was built with another transform or another `normalize`", under_its_key)
        if version.fields.isdisjoint(content) and len(version.fields) < len(fields):
            return _Doubt(sample, version, "has none of its fields", under_its_key)
        if namesake and None in conversions:
            why = "has other content under its key, and no record tells whether both were converted alike"
            return _Doubt(sample, version, why, under_its_key)
        if namesake and traits.resemble(content, namesake.content):
            return _Doubt(sample, version, "has similar content under its key", under_its_key)
        return None

    def _relatives(self, sample: PickedSample, version: Version) -> list[str]:
        """Return the keys of the version's samples that may be edits of the picked sample.

        Such a sample has a substantial value that is unique to the picked one, or half of its unique values, or all of
        its several texts, or a long line that is unique to it.
        """
        unique_parts = [
            part for part in dict.fromkeys(all_parts(sample.content)) if self._is_unique_to_picked(part, sample)
        ]
        scores: Counter[str] = Counter()
        for part in unique_parts:
            for key in self._matching(version, values_mark([part])).values():
                # A substantial value weighs as much as all of the values together, so it is enough by itself.
                weight = len(unique_parts) if traits.is_substantial(part) else 1
                scores[key] += weight
        relatives = [key for key, score in scores.items() if 2 * score >= len(unique_parts)]
        keys_by_text = [set(self._matching(version, values_mark([text])).values()) for text in self._texts[id(sample)]]
        if len(keys_by_text) > 1:
            relatives += sorted(set.intersection(*keys_by_text))
        for mark, samples in self._lines.items():
            is_line_of_sample = any(owner is sample for owner in samples)
            if is_line_of_sample and not self._others_with_line(sample.version, mark):
                relatives += self._others_with_line(version, mark)
        return list(dict.fromkeys(relatives))

    def _others_with_line(self, version: Version, line: Mark) -> list[str]:
        """Return the keys of the version's unpicked samples that have this line as a whole text or within a text."""
        return self._unpicked(self._matching(version, line) | self._quotes[version.info.identity].get(line, {}))

    def _unpicked(self, matches: dict[_Identity, str]) -> list[str]:
        """Return the keys of the matching samples whose content and label are not those of a picked sample."""
        return [key for identity, key in matches.items() if identity not in self._picked_identities]

    def _is_unique_to_picked(self, part: Part, sample: PickedSample) -> bool:
        """Return whether the value is distinctive, and only picked samples have it in the version of `sample`."""
        mark = values_mark([part])
        return mark in self._single_values and self._matching(sample.version, mark).keys() <= self._picked_identities

    def _matching(self, version: Version, mark: Mark) -> dict[_Identity, str]:
        """Return the version's samples that match the mark, as one key for each distinct content and label."""
        return self._matches[version.info.identity].get(mark, {})

    def _wrong_matches(self, version: Version, mark: Mark, samples: Sequence[PickedSample]) -> list[str]:
        """Return the keys of the version's samples that the mark would erase by mistake.

        `samples` are the picked samples that the mark was taken from. An unpicked match may be just another form of one
        of them. That is ruled out if the version also has a picked sample itself, or has more such matches than the
        user named keys.
        """
        matches = self._matching(version, mark)
        if _is_in_doubt(mark, matches):
            return []
        other_keys = self._unpicked(matches)
        is_beside_a_picked_one = len(other_keys) < len(matches)
        named_keys = {sample.named_key for sample in samples}
        if is_beside_a_picked_one or len(other_keys) > len(named_keys):
            return other_keys
        return []


def _excluded_fields(mark: Mark, sample: PickedSample) -> tuple[str, ...]:
    """Return the fields that a match must not have, if the mark is of only some of the sample's fields.

    Some of a sample's fields stand for it only in a version where its other fields are gone.
    """
    return tuple(sorted(sample.content.keys() - mark.fields)) if mark.kind == "fields" else ()


def _is_in_doubt(mark: Mark, matches: Iterable[_Identity]) -> bool:
    """Return whether all of these matches may be chance, so that the mark erases none of them."""
    return all(mark.is_in_doubt_among(len(values)) for values, _ in matches)


def _candidates_of(doubt: _Doubt) -> list[PickedSample]:
    """Read the doubt's candidates as picked samples, which count under the key that the user named."""
    return [replace(sample, named_key=doubt.sample.named_key) for sample in samples_at(doubt.version, doubt.candidates)]


def _refusal(doubt: _Doubt) -> UsageError:
    """Return the error that explains a doubt, and names the options that would settle it."""
    path = doubt.version.path
    lines = [f"Nothing was changed, since it cannot be decided which samples are {doubt.sample.named_key!r}."]
    if doubt.candidates:
        lines.append(f"{path} {doubt.why}: {some_of(doubt.candidates)}. To erase those too, add --similar.")
    else:
        lines.append(f"{path} {doubt.why}. If it has the sample, purge that with its key there, --in {path} --exact.")
    if not doubt.is_inseparable:
        lines.append("To erase only what equals the named samples in every field, add --exact.")
    return UsageError("\n".join(lines))


def _require_own_content(sample: PickedSample, in_doubt: InDoubt) -> None:
    """Raise UsageError for a sample that cannot be purged by its content: an empty one, or a row of tokens.

    A row of tokens is allowed with `--exact`, which makes `in_doubt` "keep".
    """
    if not sample.content:
        raise UsageError(f"Nothing was changed: {sample.key!r} has no content by which to tell it from other samples.")
    if _holds_token_rows(sample.version) and in_doubt != "keep":
        raise UsageError(
            f"Nothing was changed: {sample.key!r} is a row of tokens. Its text may go on in the rows beside it, and "
            "is cut into other rows whenever the source changes. Take the text out of the source, build again, and "
            "purge each row that has any of it from each version, with --in VERSION --exact."
        )


def _holds_token_rows(version: Version) -> bool:
    """Return whether the version was built with `normalize.tokens`, so that its samples are rows of tokens."""
    return bool(version.entry and version.entry.build and normalizes(version.entry.build, "tokens"))


def _conversion_of(version: Version) -> str | None:
    """Return the hash of how the version's samples were converted: "" if they were not, and None if that is unknown.

    An archive with no record of its build is taken to hold its source's samples as they were.
    """
    if version.entry and version.entry.build:
        return version.conversion
    return version.conversion or ""


def _places_of(picked: Sequence[PickedSample]) -> set[bytes]:
    """Return hashes that tie each converted sample's key to the version of the source's files that it came from.

    A build that converts in another way cannot match the marks. But as long as the source's files stay the same, the
    key still names the sample. A hash without a key tells a build that there are such hashes for its files.
    """
    places = set()
    for sample in picked:
        version = sample.version
        if version.entry and version.entry.build and version.conversion != "" and not _holds_token_rows(version):
            places.add(place_hash(version.entry.build.source_version))
            places.add(place_hash(version.entry.build.source_version, sample.key))
    return places


def _identity(content: Content, label: Label) -> _Identity:
    """Return what tells a sample from others: its values, and its label unless it has a file.

    One photo in two classes is one sample. Two short rows with different labels may well be two.
    """
    includes_file = any(part.kind == "file" for part in all_parts(content))
    # Two spellings of a number have one digest, and may yet be two samples.
    values = frozenset((name, part.digest + part.text[:LONGEST_SCALAR]) for name, part in content.items())
    if includes_file:
        return values, None
    return values, label


def _search(version: Version, matcher: Matcher, most: int) -> tuple[_Matches, _Matches]:
    """Search a version, and return the samples that match each mark, and those that have its value as a line.

    Each of the two results keeps at most `most` distinct samples for a mark.
    """
    matches: _Matches = defaultdict(dict)
    quotes: _Matches = defaultdict(dict)
    with version.open() as archive:
        label_field = archive.index.label_field
        for _, sample in samples_that_may_match(archive, matcher):
            content = content_of(sample, label_field)
            label = sample.fields.get(label_field or "")
            for results, marks in ((matches, matcher.marks_of(content)), (quotes, matcher.quoted_in(content))):
                for mark in marks:
                    if len(results[mark]) < most:
                        results[mark].setdefault(_identity(content, label), sample.key)
    return dict(matches), dict(quotes)
