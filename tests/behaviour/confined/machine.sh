# shellcheck shell=bash
# Makes, in new namespaces, a machine with a plain user, and runs a command there. The arguments
# are errand, the tests' cache, and the command. The files in `bin`, beside this one, go to /mnt/bin.
set -eu
errand=$1 cache=$2 here=$(dirname "$0") rust=$(rustc --print sysroot)
shift 2
ip link set lo up

# The user must reach the installed tools, which may lie in root's home.
mount -t tmpfs -o mode=755 none /mnt
mkdir /mnt/cache /mnt/rust /mnt/bin
mount --bind "$cache" /mnt/cache
mount --bind "$rust" /mnt/rust
cp "$errand" /mnt/bin/errand
cp "$here"/bin/* /mnt/bin
cp "$(command -v rustup)" /mnt/bin/rustup-init
if [[ $cache = "$HOME"/* ]]; then
    mount -t tmpfs -o mode=755 none "$HOME"
    mkdir -p "$cache" && mount --bind /mnt/cache "$cache"
fi
rm -rf "${here:?}/home" && mkdir -p "$here/home/ada/project" "$here/etc" "$here/work"
chown -R 4242:4242 "$here/home/ada"
mount --bind "$here/home" /home

# The account is in no file that the sandbox sees, as one from LDAP is not. ssh includes a file of root's.
mount -t overlay -o "lowerdir=/etc,upperdir=$here/etc,workdir=$here/work" none /etc
sed -i -E '/extrausers/!s/^(passwd|group):.*/& extrausers/' /etc/nsswitch.conf
echo 'SendEnv MINE' >/etc/ssh/ssh_config.d/mine.conf
mount -t tmpfs none /var/lib/extrausers
echo 'ada:x:4242:4242:Ada:/home/ada:/bin/bash' >/var/lib/extrausers/passwd
echo 'staff-of-ada:x:4242:' >/var/lib/extrausers/group
mount -t tmpfs none /tmp

cd /home/ada/project
path=/mnt/bin:$cache/toolchains/bin:$cache/network-clients/bin:/usr/local/bin:/usr/bin:/bin
exec setpriv --reuid 4242 --regid 4242 --clear-groups env -i HOME=/home/ada PATH="$path" LANG=C.UTF-8 "$@"
