#!/bin/sh
# Usage: make-secrets.sh DATABASE_FOLDER S3_FOLDER SERVICE_FOLDER
# Makes whichever secrets are missing, and never replaces one. The service's copies are derived anew.
set -eu
umask 077
database=$1 s3=$2 service=$3

# Each file appears whole or not at all, so an interrupted first start can be repeated.
write() { cat >"$1.new" && mv "$1.new" "$1"; }

secret() {
    [ -s "$1" ] && return
    value=$(openssl rand -hex 24)
    echo "$value" | write "$1"
}

certificate() {
    [ -s "$1/cert.pem" ] && [ -s "$1/key.pem" ] && return
    rm -f "$1/cert.pem"
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 -subj /CN=cnnreg \
        -addext "subjectAltName=$2" -addext basicConstraints=critical,CA:FALSE \
        -keyout "$1/key.pem" -out "$1/cert.pem.new"
    mv "$1/cert.pem.new" "$1/cert.pem"
}

secret "$database/password"
secret "$s3/secret-key"
secret "$service/token"
certificate "$service" "DNS:localhost,IP:127.0.0.1,DNS:service${TLS_NAMES:+,$TLS_NAMES}"
certificate "$s3" DNS:s3

write "$service/pgpass" <<END
*:*:cnnreg:cnnreg:$(cat "$database/password")
END

write "$service/aws-credentials" <<END
[default]
aws_access_key_id = cnnreg
aws_secret_access_key = $(cat "$s3/secret-key")
END

write "$s3/identities.json" <<END
{"identities": [{
  "name": "cnnreg",
  "credentials": [{"accessKey": "cnnreg", "secretKey": "$(cat "$s3/secret-key")"}],
  "actions": ["Admin", "Read", "Write", "List"]
}]}
END
