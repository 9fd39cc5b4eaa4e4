#!/bin/sh
# Gives a running sshd more host keys, a host certificate, and an authority for users' keys.
set -eu
cd /etc/ssh
ssh-keygen -q -N '' -t ecdsa -f ssh_host_ecdsa_key
ssh-keygen -q -N '' -t rsa -b 2048 -f ssh_host_rsa_key
ssh-keygen -q -N '' -t ed25519 -f /ca
ssh-keygen -q -N '' -t ed25519 -f /users
ssh-keygen -q -s /ca -I host -h -n 127.0.0.1 ssh_host_ed25519_key.pub
cat >>sshd_config <<END
HostKey /etc/ssh/ssh_host_ecdsa_key
HostKey /etc/ssh/ssh_host_rsa_key
HostCertificate /etc/ssh/ssh_host_ed25519_key-cert.pub
TrustedUserCAKeys /users.pub
END
pid=$(cat /run/sshd.pid)
rm /run/sshd.pid
kill -HUP "$pid"
until [ -e /run/sshd.pid ]; do sleep 0.05; done
echo ready
