#!/bin/sh
# Makes ca.pem, and cert.pem with key.pem, which serve both a client and a server on 127.0.0.1.
set -eu
request() {
    openssl req -x509 -days 1 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 "$@"
}
request -subj /CN=ca -keyout ca.key -out ca.pem
request -subj /CN=peer -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
    -addext basicConstraints=CA:false -addext subjectAltName=IP:127.0.0.1

# socat fails a client with a certificate that resumes a session, so it must issue no tickets.
cat >openssl.cnf <<END
openssl_conf = main
[main]
ssl_conf = ssl
[ssl]
system_default = defaults
[defaults]
Options = -SessionTicket
END
