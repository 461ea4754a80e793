"""A report as one HTML file, with no script and nothing to fetch."""

import base64
import re
from collections import Counter

import jinja2

from nra_reader.media.excerpts import EXCERPT_SECONDS
from nra_reader.units import counted, format_size
from nra_writer.quality.report.findings import RejectedSample, Report

# These characters are shown as escapes: a control would be invisible, and a direction mark would reverse later text.
_HIDDEN = {code: f"\\x{code:02x}" for code in (*range(9), 11, 12, *range(14, 32), 127)}
_HIDDEN |= {code: f"\\u{code:04x}" for code in (*range(0x202A, 0x202F), *range(0x2066, 0x206A))}


def render_html(report: Report) -> str:
    """Return a report as one HTML page, with its images and clips embedded."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nra_writer.quality.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "counted": counted,
        "number": "{:,}".format,
        "short": _short,
        "size": format_size,
    }
    findings = report.findings
    page = environment.get_template("report.html").render(
        found=findings,
        gallery=report.gallery,
        groups=report.groups,
        reasons=dict(Counter(map(_cause, findings.rejects)).most_common()),
        label_totals={label: sum(splits.values()) for label, splits in findings.labels.items()},
        object_totals={name: sum(splits.values()) for name, splits in findings.objects.items()},
        excerpt_seconds=EXCERPT_SECONDS,
    )
    # A JSON file may hold half of a surrogate pair, which UTF-8 cannot.
    return page.translate(_HIDDEN).encode(errors="backslashreplace").decode()


def _cause(reject: RejectedSample) -> str:
    """Return a reject's reason without the file's name and with N for each number, so that like ones count together."""
    cause = reject.reason
    if reject.key:
        # A file's id is the sample's key and an extension, and a colon follows it.
        after_key = reject.reason.partition(reject.key)[2]
        if re.match(r"\S*: ", after_key):
            cause = after_key.partition(": ")[2]
    return re.sub(r"\b\d[\d,]*\b", "N", cause)


def _short(value: float) -> str:
    """Return a number in about four characters, such as 1.5k or 20M, to fit a plot's column."""
    for suffix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{value:.3g}{suffix}"
        value /= 1000
    return f"{value:.3g}T"
