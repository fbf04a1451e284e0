"""Compares an install's exports with those measured from the vendor's release.

Usage: symbols.py ABI_JSON RELEASE INSTALL
"""

import json
import re
import subprocess
import sys
from pathlib import Path

functions = json.loads(Path(sys.argv[1]).read_text())["functions"]
release, root = sys.argv[2], Path(sys.argv[3])
headers = "".join(path.read_text() for path in root.glob("include/cann/*.h"))
measured = {name for name, facts in functions.items() if facts["lib"]}
declared = set(re.findall(r"(\w+)\(", headers)) & measured

homes: dict[str, set[str]] = {name: set() for name in declared}
for library in root.glob("lib*/*.so"):
    table = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    for name in declared & set(table.split()):
        homes[name].add(library.name)

# 9.1.0 has not been measured. Its headers have the same calls of ours as master's.
measured_as = "master" if release == "9.1.0" else release

wrong = []
for name, found in sorted(homes.items()):
    wanted = {functions[name]["lib"].get(measured_as)} - {None}
    # From the source: no header declares libhccl's own barrier.
    if name == "HcclBarrier" and measured_as == "master":
        wanted.add("libhccl.so")
    if "libacl_rt.so" in wanted:
        wanted.add("libascendcl.so")
    if found != wanted:
        wrong.append(
            f"{name} is in {sorted(found)}, but {release} has it in {sorted(wanted)}"
        )
if wrong or len(declared) < 100:
    sys.exit("\n".join(wrong) or f"only {len(declared)} calls were compared")
print(
    f"{release}: {len(declared)} calls are where the vendor has them, or absent as there"
)
