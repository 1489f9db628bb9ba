# shellcheck shell=bash
# Gets QEMU and mmdebstrap from Debian, and runs QEMU. The caller sets $tools, where they are kept, and $scratch.
: "${tools:?}" "${scratch:?}"

# Takes the packages of the emulators. They are unpacked, because installing QEMU can make apt remove a backported
# qemu-utils.
fetch_tools() (
    mkdir "$scratch/debs"
    cd "$scratch/debs" || exit
    apt-get --simulate install --reinstall --no-install-recommends mmdebstrap qemu-system-common qemu-system-data seabios "$@" |
        awk '$1 == "Inst" { print $2 }' | xargs apt-get -qq -o APT::Sandbox::User=root download
    for deb in *.deb; do
        dpkg-deb -x "$deb" tools
    done
    mv -T tools "$tools"
)

# Becomes QEMU for a processor, with no network and no display.
exec_qemu() {
    exec env -i TMPDIR="$scratch" QEMU_MODULE_DIR="$tools/usr/lib/x86_64-linux-gnu/qemu" \
        LD_LIBRARY_PATH="$tools/usr/lib/x86_64-linux-gnu:$tools/lib/x86_64-linux-gnu:$tools/usr/lib" \
        timeout 2h "$tools/usr/bin/qemu-system-$1" -L "$tools/usr/share/qemu" -L "$tools/usr/share/seabios" \
        -m 2G -nodefaults -nic none -display none -no-reboot "${@:2}" </dev/null
}
