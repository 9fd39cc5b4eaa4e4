#!/bin/sh
# Makes a Debian package and a wheel, and serves them. The server's first line names its port.
mkdir -p deb/DEBIAN deb/usr/bin greet-1.dist-info
printf 'Package: hello-errand\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' >deb/DEBIAN/control
printf '#!/bin/sh\necho from apt\n' >deb/usr/bin/hello-errand
printf '#!/bin/sh\nchown root:adm /usr/bin/hello-errand\n' >deb/DEBIAN/postinst
chmod -R 755 deb
dpkg-deb --root-owner-group --build deb hello.deb >/dev/null
{
    cat deb/DEBIAN/control
    printf 'Filename: ./hello.deb\nSize: %s\nSHA256: %s\n' "$(wc -c <hello.deb)" "$(sha256sum hello.deb | cut -c1-64)"
} >Packages

echo 'def main(): print("from pip")' >greet.py
printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1\n' >greet-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >greet-1.dist-info/WHEEL
printf '[console_scripts]\ngreet = greet:main\n' >greet-1.dist-info/entry_points.txt
: >greet-1.dist-info/RECORD
python3 -m zipfile -c greet-1-py3-none-any.whl greet.py greet-1.dist-info
exec python3 -u -m http.server --bind 127.0.0.1 0
