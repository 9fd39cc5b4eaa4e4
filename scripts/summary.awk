# Adds up the output of `cargo test`, names what was skipped, and repeats why each test failed.
/^test result:/ { passed += $4; failed += $6; skipped += $8; lines = 0 }
/^skipped [0-9]+: / { count = $2 + 0; sub(/^skipped [0-9]+: /, ""); reasons[$0] += count }
/ \.\.\. ignored \(/ { sub(/^.* ignored \(/, ""); sub(/\)$/, ""); reasons[$0]++ }
/^---- .* ----$/ { lines = 30 }
lines > 0 && NF > 0 { lines--; failures = failures substr($0, 1, 400) "\n" }
END {
    for (reason in reasons) printf "%5d skipped: %s\n", reasons[reason], reason | "sort -k3"
    close("sort -k3")
    printf "%s%d passed, %d failed, %d skipped\n", failures, passed, failed, skipped
}
