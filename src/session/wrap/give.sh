# shellcheck shell=sh
# Puts the files of $2/new in the home, $1, and then keeps them as $2/old. A file that is there
# already is replaced only if it is still as errand gave it, since it may be the user's own.
set -e
home=$1 given=$2
cd "$given/new"
find . -type f | while IFS= read -r file; do
    if [ ! -e "$home/$file" ] || cmp -s "$home/$file" "$given/old/$file"; then
        { mkdir -p "$(dirname "$home/$file")" && cp "$file" "$home/$file"; } || :
    fi
done
cd "$given"
rm -rf old
mv new old
printf %s "$3" >digest
