# Adds up the output of `cargo test`, and names what was skipped.
/^test result:/ { passed += $4; failed += $6; skipped += $8 }
/^skipped [0-9]+: / { count = $2 + 0; sub(/^skipped [0-9]+: /, ""); reasons[$0] += count }
/ \.\.\. ignored \(/ { sub(/^.* ignored \(/, ""); sub(/\)$/, ""); reasons[$0]++ }
END {
    for (reason in reasons) printf "%5d skipped: %s\n", reasons[reason], reason | "sort -k3"
    close("sort -k3")
    printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped
}
