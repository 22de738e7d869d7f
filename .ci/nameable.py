#!/usr/bin/env python3
"""Fails if the public library shows a type that its users cannot name.

rustc's `unnameable_types` looks within one crate, and `shardwise` exports parts of many. Its
reference links every type that it exports, so any other word in a signature gives one away.
"""

import html
import json
import re
import subprocess
import sys
from pathlib import Path

# Other crates' traits, which users name through those crates or meet only as bounds.
FOREIGN = {"Deserialize", "DeserializeOwned", "Deserializer", "Pod", "Serialize", "Serializer"}
# It keeps users from adding element types to the communicator.
SEALED = {"Sealed"}

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<h[34] class="code-header">(.*?)</h[34]>', re.DOTALL)
FIELD = re.compile(r'class="anchor field">§</a><code>(.*?)</code>', re.DOTALL)
VARIANT = re.compile(r"^\s*(?:#\[.*?\]\s*)?[A-Z]\w*")
# `S::Ok` and `Item = T` name associated types, and `Kind::First` is a value.
TYPE = re.compile(r"(?<!::)\b[A-Z][a-z]\w*\b(?! =|::)")
# From here on, a page shows what other crates have written.
INHERITED = re.compile(r'id="(?:synthetic-implementations|blanket-implementations|aliased-type)"')
MARKUP = re.compile(r"<summary.*?</summary>|//.*|<[^>]*>")
LINK = re.compile(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', re.DOTALL)


def unnameable(page: Path, root: Path) -> set[str]:
    """The types in the signatures of `page` that have no page under `root` or in std."""

    def unless_known(link: re.Match[str]) -> str:
        target = link[1]
        is_known = target.startswith(("#", "https://doc.rust-lang.org/")) or (
            "://" not in target and (page.parent / target).resolve().is_relative_to(root)
        )
        return "_" if is_known else link[2]

    def plain(markup: str) -> str:
        return html.unescape(
            MARKUP.sub("", LINK.sub(unless_known, markup.replace("<div", " <div")))
        )

    kind, own, _ = page.name.split(".")
    text = INHERITED.split(page.read_text(encoding="utf-8"))[0]
    inherent, _, of_traits = text.partition('id="trait-implementations"')
    declaration = plain("".join(DECLARATION.findall(text)))
    signatures = [plain(field) for field in FIELD.findall(text)]
    # An enum's variants each have a header, which starts with their name.
    signatures += [VARIANT.sub("", plain(header)) for header in HEADER.findall(inherent)]
    signatures += [] if kind == "enum" else [declaration]
    # The methods of a trait have the signatures that it gave them.
    headers = map(plain, HEADER.findall(of_traits))
    signatures += [header for header in headers if header.startswith(("impl", "type"))]

    generics = "".join(re.findall(rf"\b{own}<(.*?)>", declaration))
    known = FOREIGN | SEALED | {own, "Self", *TYPE.findall(generics)}
    return set(TYPE.findall("\n".join(signatures))) - known


def main() -> None:
    subprocess.run(["cargo", "doc", "--locked", "--no-deps", "--lib", "--quiet"], check=True)
    metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"])
    root = Path(json.loads(metadata)["target_directory"]).resolve() / "doc/shardwise"
    pages = sorted(root.rglob("*.*.html"))

    # Seen from a folder that holds no page, `Error` must show its causes, or rustdoc has changed.
    if "EngineError" not in unnameable(root / "enum.Error.html", root / "none"):
        sys.exit("cannot find the signatures in rustdoc's pages")
    faults = sorted({(page, name) for page in pages for name in unnameable(page, root)})
    for page, name in faults:
        print(f"{page.relative_to(root)} shows `{name}`, which shardwise does not export")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
