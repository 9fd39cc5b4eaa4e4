# shellcheck shell=sh
# Makes three small files in the working directory, and leaves 100 KiB of its filesystem free.
echo old >plain
echo old >linked
ln linked hard
head -c 102400 /dev/zero >spare
cat /dev/zero >filler 2>/dev/null
rm spare
