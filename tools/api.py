"""Lists the public API of a workspace's published libraries, and compares two lists.

Usage: api.py list WORKSPACE TARGET_DIR
       api.py compare RELEASED CURRENT

A list maps each public path, trait implementation and Cargo feature to its declaration
in rustdoc's JSON, without what a user cannot depend on: parameter names, private
modules and `#[doc(hidden)]` items. Each entry of the release must be unchanged. So
an addition passes, unless it is a variant of an exhaustive enum, a field of a struct
that users can build, or a required item of a trait that users can implement.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = Any
Entries = Iterator[tuple[str, Json]]

# Entries that may change, each with the reason why no user's program breaks.
ALLOWED = {
    "cann_sys::Api: all fields": "it comes from `load` or `default`, and grows with CANN",
    "hccl::Collectives": "only the module of its hidden, sealing supertrait differs",
}

# Auto traits that stable Rust cannot name.
UNSTABLE_TRAITS = {"core::Freeze", "core::UnsafeUnpin"}


class Crate:
    """The rustdoc JSON of one library."""

    def __init__(self, file: Path) -> None:
        self.doc = json.loads(file.read_text())
        self.nameable = set(self.reachable(self.doc["root"]))

    def reachable(self, item_id: int) -> Iterator[int]:
        """The item, and all that it contains or re-exports."""
        yield item_id
        inner = (self.item(item_id) or {}).get("inner", {})
        if "use" in inner:
            yield from self.reachable(inner["use"]["id"])
        for member in inner.get("module", {}).get("items", []):
            yield from self.reachable(member)

    def item(self, item_id: int | None) -> Json:
        """The item, or `None` if it is private, hidden or another crate's."""
        return self.doc["index"].get(str(item_id))

    def items(self, ids: list[int | None]) -> list[Json]:
        return [item for item in map(self.item, ids) if item]

    def name(self, item_id: int, spelling: str) -> str:
        """The crate and name of an item, which may move between private modules."""
        known = self.doc["paths"].get(str(item_id))
        if not known:
            return spelling.split("::")[-1]
        return f"{known['path'][0]}::{known['path'][-1]}"

    def plain(self, value: Json) -> Json:
        """`value` with names for ids, and without empty parts and parameter names."""
        if isinstance(value, list):
            return [self.plain(part) for part in value]
        if not isinstance(value, dict):
            return value
        value = dict(value)
        if "id" in value:
            value["path"] = self.name(value.pop("id"), value["path"])
        if "is_c_variadic" in value:
            value["inputs"] = [
                ["self", kind] if name == "self" else kind
                for name, kind in value["inputs"]
            ]
        parts = {key: self.plain(part) for key, part in value.items()}
        return {key: part for key, part in parts.items() if part}

    def entries(self, path: str, item: Json) -> Entries:
        ((kind, inner),) = item["inner"].items()
        if kind == "module":
            yield path, kind
            yield from self.members(path, inner["items"])
        elif kind in ("struct", "union", "enum", "variant"):
            yield path, [kind, self.plain(inner.get("generics"))]
            yield from self.contents(path, item, inner)
            for block in self.items(inner.get("impls", [])):
                yield from self.implementation(path, block["inner"]["impl"])
        elif kind == "trait":
            yield from self.trait(path, inner)
        elif kind == "function":
            yield path, self.plain({**inner, "has_body": None})
        elif kind in ("constant", "assoc_const", "static"):
            yield path, [kind, self.plain(inner["type"])]
        elif kind == "macro":
            yield f"{path}!", kind
        else:
            yield path, [kind, self.plain(inner)]

    def members(self, path: str, ids: list[int | None]) -> Entries:
        for item in self.items(ids):
            use = item["inner"].get("use")
            if not use:
                yield from self.entries(f"{path}::{item['name']}", item)
            elif not (target := self.item(use["id"])):
                # If that crate is ours, it has its own entries.
                yield f"{path}::{use['name']}", self.name(use["id"], use["source"])
            elif use["is_glob"]:
                yield from self.members(path, target["inner"]["module"]["items"])
            else:
                yield from self.entries(f"{path}::{use['name']}", target)

    def contents(self, path: str, item: Json, inner: Json) -> Entries:
        """Fields or variants, and the whole list if users can rely on its being whole."""
        shape = inner.get("kind", inner)
        if isinstance(shape, str):
            shape = {"fields": []}
        shape = shape.get("plain") or shape.get("struct") or shape
        noun = "variants" if "variants" in shape else "fields"
        ids = shape.get(noun, shape.get("tuple"))
        yield from self.members(path, ids)
        has_private = None in ids or shape.get(f"has_stripped_{noun}")
        if not has_private and "non_exhaustive" not in item["attrs"]:
            yield f"{path}: all {noun}", sorted(m["name"] for m in self.items(ids))

    def implementation(self, path: str, block: Json) -> Entries:
        if block["blanket_impl"] or block["is_negative"]:
            return
        header = self.plain({key: block[key] for key in ("for", "generics")})
        if not block["trait"]:
            owner = path + text(header["for"].get("resolved_path", {}).get("args"))
            for name, declaration in self.members(owner, block["items"]):
                yield name, [header, declaration]
            return
        trait = self.plain(block["trait"])
        if trait["path"] not in UNSTABLE_TRAITS:
            name = f"{path}: impl {trait['path']}{text(trait.get('args'))}"
            name += f" for {text(header['for'])}"
            types = [
                self.plain(item["inner"])
                for item in self.items(block["items"])
                if "assoc_type" in item["inner"]
            ]
            yield name, [header, types]

    def trait(self, path: str, inner: Json) -> Entries:
        keys = ("generics", "bounds", "is_unsafe")
        yield path, ["trait", self.plain({key: inner[key] for key in keys})]
        yield from self.members(path, inner["items"])
        if inner["is_dyn_compatible"]:
            yield f"{path}: usable as dyn", True
        for block in self.items(inner["implementations"]):
            yield from self.implementation(path, block["inner"]["impl"])
        if not self.is_sealed(inner):
            required = filter(is_required, self.items(inner["items"]))
            yield f"{path}: all required items", sorted(i["name"] for i in required)

    def is_sealed(self, trait: Json) -> bool:
        """Whether a supertrait is private, hidden or sealed."""
        for bound in trait["bounds"]:
            if "trait_bound" not in bound:
                continue
            parent_id = bound["trait_bound"]["trait"]["id"]
            if self.doc["paths"].get(str(parent_id), {}).get("crate_id", 0) != 0:
                continue
            parent = self.item(parent_id)
            if not parent or parent_id not in self.nameable:
                return True
            if self.is_sealed(parent["inner"]["trait"]):
                return True
        return False


def is_required(item: Json) -> bool:
    ((kind, inner),) = item["inner"].items()
    default = {"function": "has_body", "assoc_const": "value", "assoc_type": "type"}
    return not inner[default[kind]]


def text(value: Json) -> str:
    """The names in a type, as a short key."""
    if isinstance(value, dict):
        return " ".join(filter(None, map(text, value.values())))
    if isinstance(value, list):
        return f"<{', '.join(map(text, value))}>"
    return str(value or "")


def list_api(workspace: str, target: Path) -> dict[str, Json]:
    command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    packages = json.loads(subprocess.check_output(command, cwd=workspace))["packages"]
    libraries = {
        library["name"]: package
        for package in packages
        for library in package["targets"]
        if package["publish"] != [] and "lib" in library["kind"]
    }
    # rustdoc's JSON is unstable, so both lists must come from the same toolchain.
    variables = {
        "RUSTC_BOOTSTRAP": "1",
        "RUSTDOCFLAGS": "-Z unstable-options --output-format json --cap-lints allow",
        "CARGO_TARGET_DIR": str(target),
    }
    command = ["cargo", "doc", "-q", "--locked", "--no-deps", "--lib", "--all-features"]
    command += [f"--package={package['name']}" for package in libraries.values()]
    subprocess.check_call(command, cwd=workspace, env=os.environ | variables)

    api: dict[str, Json] = {}
    for name, package in libraries.items():
        crate = Crate(target / "doc" / f"{name}.json")
        api.update(crate.entries(name, crate.item(crate.doc["root"])))
        api.update((f"{name}: feature {key}", True) for key in package["features"])
    return api


def compare(released: dict[str, Json], current: dict[str, Json]) -> None:
    broken = []
    for name, was in released.items():
        if name in ALLOWED:
            continue
        if name not in current:
            broken.append(f"removed: {name}")
        elif current[name] != was:
            broken.append(f"changed: {name}\n  was {was}\n  now {current[name]}")
    if broken:
        remedy = "Restore these. If no program can break, say why in ALLOWED of tools/api.py."
        sys.exit("\n".join([*broken, remedy]))
    if not released:
        sys.exit("the release's list is empty, so nothing was compared")
    added = len(current.keys() - released.keys())
    print(f"{len(released)} entries of the released API are kept, and {added} are new")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["list", workspace, target]:
            json.dump(list_api(workspace, Path(target).resolve()), sys.stdout)
        case ["compare", *files] if len(files) == 2:
            compare(*(json.loads(Path(file).read_text()) for file in files))
        case _:
            sys.exit(__doc__)
