#!/usr/bin/env bash
# Usage: arm-environment.sh FOLDER
# Unpacks Debian's qemu and its arm64 CPython into FOLDER, and makes that a virtual environment.
# apt works on lists of its own there, so this needs no root and changes nothing in the system.
set -euo pipefail
rm -rf "$1"
mkdir -p "$1"/{bin,apt/lists/partial,apt/archives/partial}
cd "$1"

touch apt/status
cat > apt/config <<EOF
Dir::State "$PWD/apt";
Dir::State::status "$PWD/apt/status";
Dir::Cache "$PWD/apt";
#clear APT::Update;
#clear APT::Architectures;
APT::Architectures { "amd64"; "arm64"; };
EOF
apt-get -qq -c apt/config update
apt-get -qq -c apt/config install --download-only --no-install-recommends \
    qemu-user-static python3:arm64 libstdc++6:arm64
for package in apt/archives/*.deb; do
    dpkg-deb --extract "$package" root
done
rm -r apt

cat > bin/qemu <<EOF
#!/bin/sh
exec "$PWD/root/usr/bin/qemu-aarch64-static" -L "$PWD/root" "\$@"
EOF

# -0 makes this script sys.executable, so that the tests' subprocesses are emulated too.
cat > bin/python <<EOF
#!/bin/sh
exec "$PWD/bin/qemu" -0 "\$0" "$PWD/root/usr/bin/python3" "\$@"
EOF
echo "home = $PWD/root/usr/bin" > pyvenv.cfg
chmod +x bin/*
