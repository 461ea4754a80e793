"""Decides which files are private: hidden ones, and the usual files of keys and tokens."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from nra_writer.formats import MEDIA_FIELDS, field_of
from nra_writer.sample import Notice, Reject, Skip
from nra_writer.sources.discovery.patterns import expand_braces, matcher

HIDDEN = "a hidden file or folder, which source.include can name"
SECRET = "a file of keys or tokens, which source.include can name"
OUTSIDE = "a link that leads out of the source"
PRIVATE_RULES = (SECRET, HIDDEN)
# A reject's reason goes into the archive, so this one does not name the file.
PRIVATE_MEDIA = "it names a hidden file or a file of keys, which is left out unless source.include names it"

_SECRET_NAME = re.compile(
    "|".join(
        [
            r"\.env.*|.*\.env|[._]netrc|\.(git-credentials|pgpass|npmrc|pypirc|s3cfg|boto|htpasswd|.*token)",
            r"id_(rsa|dsa|ecdsa|ed25519)([-_.].*)?|rclone\.conf|kubeconfig|stored_tokens",
            r".*\.(pem|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|ovpn|tfstate)",
        ]
    ),
    re.DOTALL,
)
_SETTINGS = r"(\.(json|ya?ml|toml|ini|cfg|conf|csv|txt|pickle))?"
# Data may have these names too, as Keynote's slides end in `.key`. So these names count only for a small file.
_SMALL_SECRET_NAME = re.compile(
    "|".join(
        [
            r".*\.key|[^.]*[-_](rsa|dsa|ecdsa|ed25519)|(deploy|ssh)[-_]?key",
            r"(kaggle( ?\(\d+\))?|client_secret.*|.*service[-_]?account.*|.*-firebase-adminsdk-.*)\.json",
            rf"(.*[-_.])?(credentials|(api|access|secret|private|root)[-_]?keys?){_SETTINGS}",
            rf"(secrets?|token|(hf|huggingface|api|access|auth|github|gitlab)[-_]?token){_SETTINGS}",
        ]
    ),
    re.DOTALL,
)
SMALL_BYTES = 32 * 1024
# These patterns match a file that is a key or holds one as a setting, and not prose or code that mentions a key.
_SECRET_CONTENT = re.compile(
    b"|".join(
        [
            rb"^-----BEGIN [A-Z ]*PRIVATE KEY|\APuTTY-User-Key-File|^AGE-SECRET-KEY-",
            rb'"private_key": *"-----BEGIN|"(client_secret|refresh_token)": *"[^"]{16}',
            rb"\A[^\n]*Access key ID,Secret access key|^(aws_secret_access_key|AWSSecretKey) *= *\S{20}",
            rb"^(export )?[A-Z_]*(TOKEN|SECRET|API_KEY|ACCESS_KEY|PASSWORD) *= *\S{16,}\s*$",
            rb"\A\s*(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[bp]-)[\w-]{20,}\s*\Z",
        ]
    ),
    re.MULTILINE,
)
_SECRET_FOLDER = re.compile(r"(^|/)\.(ssh|aws|azure|gnupg|kube|docker|kaggle|config/(gcloud|gh|rclone))(/|$)")
# A part of a path that starts with a dot, other than `.` and `..`.
_HIDDEN_PART = re.compile(r"(?:^|/)(\.(?!\.?(?:/|$))[^/]*)")
_NAMES_SHOWN = 20
_NAMES_SHOWN_A_FOLDER = 5


def is_secret(name: str, size: int | None = None) -> bool:
    """Tell whether a path is that of a usual file of keys or tokens. A glob counts if it spells such a path."""
    if _may_be_hidden(name) and _SECRET_FOLDER.search(name):
        return True
    # Most files of a large source are media, and this check spares them the slower patterns.
    if field_of(name) in MEDIA_FIELDS:
        return False
    base = name.rpartition("/")[2].lower().removesuffix("~").removesuffix(".bak").removesuffix(".old")
    is_small = size is None or size <= SMALL_BYTES
    return bool(_SECRET_NAME.fullmatch(base) or (is_small and _SMALL_SECRET_NAME.fullmatch(base)))


def holds_a_secret(content: bytes) -> bool:
    return bool(_SECRET_CONTENT.search(content))


def _may_be_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def glob_for(name: str) -> str:
    """Return a glob that asks for the file of this very name, with any glob syntax in the name replaced by `?`."""
    return re.sub(r"[*\[\]{}]", "?", name)


class Privacy:
    """Says which files to leave out, given the globs by which the user has asked for files.

    As in a shell, a wildcard does not ask for a hidden name: the glob must spell its dot. In the same way `*.json`
    does not ask for `kaggle.json`, while `kaggle.json` and `*.pem` ask for what they match.
    """

    def __init__(self, patterns: Iterable[str] | None) -> None:
        globs = [glob.removeprefix("./") for pattern in patterns or () for glob in expand_braces(pattern)]
        # The globs that can ask for a private file.
        self.globs = [glob for glob in globs if _HIDDEN_PART.search(glob) or is_secret(glob)]
        # For each such glob: whether it matches a path, and whether it spells out one hidden part of a path.
        self._matches = {glob: matcher([glob], anywhere=True) for glob in self.globs}
        globs_of_one_name = [glob for glob in globs if glob and "*" not in glob.rpartition("/")[2]]
        self._names = matcher(globs_of_one_name, anywhere=True)
        self._spells = {glob: matcher(_HIDDEN_PART.findall(glob)) for glob in self.globs}

    def rule_for(self, name: str, size: int | None = None, target: str = "") -> str | None:
        """Return the rule that leaves this file out, or None. `target` is where the file leads, if it is a link."""
        secret = is_secret(name, size) or bool(target and is_secret(target, size))
        hidden_parts = _HIDDEN_PART.findall(name) if _may_be_hidden(name) else []
        if not secret and not hidden_parts:
            return None
        for glob in self.globs:
            spells_name = all(map(self._spells[glob], hidden_parts)) and (not secret or is_secret(glob))
            if spells_name and self._matches[glob](name):
                return None
        return SECRET if secret else HIDDEN

    def names(self, name: str) -> bool:
        """Tell whether a glob asks for this file by name, with no `*` in its last part."""
        return bool(self._names(name))

    def may_ask_for_files_in(self, folder: str) -> bool:
        """Tell whether files in a folder could be taken: its path has no hidden part, or a glob spells out each one."""
        hidden_parts = _HIDDEN_PART.findall(folder)
        return not hidden_parts or any(all(map(spells, hidden_parts)) for spells in self._spells.values())


def source_notes(remarks: Iterable[Reject | Skip | Notice]) -> list[str]:
    """Return the summary's lines about private files and links. They are for the user alone, and never published."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for remark in remarks:
        if isinstance(remark, Skip):
            names[remark.rule].append(remark.key)
        elif isinstance(remark, Notice):
            names[remark.topic].append(remark.key)
    titles = {
        SECRET: "Left out as keys or tokens",
        HIDDEN: "Left out as hidden",
        OUTSIDE: "Links that lead out of the source, and were followed",
    }
    return [f"{title}: {_short_list(names[why])}." for why, title in titles.items() if names[why]]


def _short_list(names: list[str]) -> str:
    """Return up to 20 of the names as one text. Many names in one folder are shortened, so as to crowd out no other."""
    by_folder: defaultdict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        hidden = _HIDDEN_PART.search(name)
        parent = name.rpartition("/")[0] or name
        folder = name[: hidden.end()] if hidden else parent
        by_folder[folder].append(name)
    shown = []
    for folder, inside in by_folder.items():
        if len(inside) > _NAMES_SHOWN_A_FOLDER:
            shown.append(f"{inside[0]} and {len(inside) - 1:,} more in {folder}/")
        else:
            shown += inside
    text = ", ".join(islice(shown, _NAMES_SHOWN))
    return f"{text} and {len(shown) - _NAMES_SHOWN:,} more" if len(shown) > _NAMES_SHOWN else text
