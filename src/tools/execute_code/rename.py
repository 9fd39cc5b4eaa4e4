from hermes_tools import patch, search_files

found = search_files(r"old_name\(", file_glob="*.py", output_mode="files_only")
for path in found["files"]:
    result = patch(path, "old_name(", "new_name(", replace_all=True)
    print(path, result.get("error", "ok"))
