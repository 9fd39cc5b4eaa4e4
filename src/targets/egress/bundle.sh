# shellcheck shell=sh
# Writes the file $1: the certificate $2, and those that the target trusts or else those on stdin.
# wget and apt have no variable for that file, only one for their settings. The user that apt
# downloads as could not read the file.
set -e
printf 'ca_certificate = %s\n' "$1" >"$1.wgetrc"
printf 'Acquire::https::CaInfo "%s";\nAPT::Sandbox::User "root";\n' "$1" >"$1.apt"
exec >"$1"
printf '%s\n' "$2"
for file in "${SSL_CERT_FILE:-}" /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt \
  /etc/ssl/ca-bundle.pem /etc/ssl/cert.pem; do
  if [ -f "$file" ] && [ -r "$file" ] && [ -s "$file" ]; then exec cat "$file"; fi
done
exec cat
