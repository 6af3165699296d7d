#!/bin/sh
# Make a certificate for one cluster in a folder, and the Dask settings that use it: sh env/tls.sh FOLDER
# Copy the folder to the same path on every host, and set DASK_CONFIG=FOLDER for every process.
set -eu
umask 077
mkdir -p "$1"
folder=$(cd "$1" && pwd)
openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=labkit \
  -keyout "$folder/key.pem" -out "$folder/cert.pem" 2>/dev/null
cat > "$folder/tls.yaml" <<END
distributed:
  comm:
    default-scheme: tls
    require-encryption: true
    tls:
      ca-file: $folder/cert.pem
      scheduler: {cert: $folder/cert.pem, key: $folder/key.pem}
      worker: {cert: $folder/cert.pem, key: $folder/key.pem}
      client: {cert: $folder/cert.pem, key: $folder/key.pem}
END
