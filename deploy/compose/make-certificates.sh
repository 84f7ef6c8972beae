#!/bin/sh
# Create a private certificate authority and one certificate that it signs. The key allows running code on the cluster.
set -eu
directory=${1:-$(dirname "$0")/certificates}
umask 077
mkdir "$directory"
cd "$directory"
key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
openssl req -x509 $key -days 365 -subj /CN=megamorph-authority -addext keyUsage=critical,keyCertSign \
    -keyout authority.key -out authority.pem
openssl req -x509 $key -days 365 -subj /CN=megamorph -addext basicConstraints=critical,CA:FALSE \
    -CA authority.pem -CAkey authority.key -keyout member.key -out member.pem
rm authority.key
