"""Renames an API across a scratch tree, and prints only a summary.

Run it with `errand run examples/rename.py`.
"""

from hermes_tools import patch, search_files, shell_quote, terminal, write_file

root = terminal("mktemp -d")["output"]
for number in range(12):
    source = f"import api\n\nprint(api.old_api_call({number}))\n"
    write_file(f"{root}/src/job_{number}.py", source)

found = search_files(r"old_api_call\(", path=root, file_glob="*.py")
paths = sorted({match["path"] for match in found["matches"]})
results = [patch(path, "old_api_call(", "new_api_call(", replace_all=True) for path in paths]
left = terminal(f"grep -r old_api_call {shell_quote(root)} | wc -l")["output"]
terminal(f"rm -r {shell_quote(root)}")

print(f"found {found['total_count']} calls in {len(paths)} files")
print(f"patched {sum(result['success'] for result in results)} files")
print(f"{left} old calls left")
