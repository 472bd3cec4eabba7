# shellcheck shell=bash
# Builds the parts of the guest that are not cached yet. Part of scripts/guest.
# shellcheck disable=SC2154 # The variables are those of scripts/guest.

guest_packages=systemd,systemd-sysv,dbus,kmod,procps,iproute2,iptables,nftables,ipset,ipvsadm
guest_packages+=,conntrack,curl,openssl,strace,containernetworking-plugins

# QEMU and the image tools are unpacked, not installed: they can conflict with installed versions.
build_tools() {
    local missing
    mapfile -t missing < <(apt-get --simulate install --no-install-recommends \
        qemu-system-x86 mmdebstrap e2fsprogs xz-utils | awk '$1 == "Inst" { print $2 }')
    apt-get -qq -o APT::Sandbox::User=root download busybox-static debian-archive-keyring "${missing[@]}" ||
        die "could not download QEMU; run apt-get update and try again"
    for package in ./*.deb; do dpkg --extract "$package" tools; done
    mv tools "$tools"
}

# The guest is this machine's Debian release, so that programs built here run there.
build_root() {
    local suite units=root/etc/systemd/system
    suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    TMPDIR=$PWD unshare --mount mmdebstrap --quiet --mode=root --variant=apt \
        --include="$guest_packages" "$suite" root "$(mirror)"
    echo guest >root/etc/hostname
    echo '127.0.0.1 localhost guest' >root/etc/hosts
    : >root/etc/resolv.conf
    printf '#!/bin/sh\nexec bash /job/job.sh\n' >root/sbin/guest-job
    chmod +x root/sbin/guest-job
    printf '[Service]\nExecStart=/sbin/guest-job\n' >$units/guest-job.service
    ln -s ../guest-job.service $units/multi-user.target.wants/
    for idle in getty.target timers.target serial-getty@.service e2scrub_reap.service; do
        ln -sf /dev/null "$units/$idle"
    done
    mke2fs -q -t ext4 -d root root.img 3G >/dev/null
    cp --dereference root/usr/bin/kmod "$tools/kmod"
    mv root.img "$cache/root.img"
}

mirror() {
    # shellcheck disable=SC2016 # apt expands it.
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

# apt, for the kernel's own Debian release, with state of its own.
suite_apt() {
    "$1" -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- \
        -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o Dir::State::status=/dev/null \
        -o APT::Sandbox::User=root "${@:2}"
}

kmod_as() { (exec -a "$1" "$tools/kmod" "${@:2}"); }

build_kernel() {
    local package release modules
    mkdir -p lists/partial archives/partial out initrd/{bin,dev,modules,root}
    echo "deb [signed-by=$tools/usr/share/keyrings/debian-archive-keyring.gpg] $(mirror) $kernel_suite main" >sources.list
    suite_apt apt-get -qq update
    package=$(suite_apt apt-cache depends linux-image-amd64 |
        awk '$1 == "Depends:" && $2 ~ /^linux-image-/ { print $2 }')
    suite_apt apt-get -qq download "$package"
    dpkg --extract ./*.deb image
    [[ -e image/lib ]] || ln -s usr/lib image/lib
    release=${package#linux-image-}
    modules=image/lib/modules/$release/kernel
    rm -rf "$modules"/sound "$modules"/drivers/{gpu,infiniband,media,scsi,staging,usb} \
        "$modules"/drivers/net/{ethernet,wireless}
    kmod_as depmod --basedir image "$release"
    mke2fs -q -t ext4 -O ^has_journal -d image/lib/modules/ out/modules.img 500M >/dev/null

    # Numbered, so that the initrd's shell loads them in order of dependency.
    local count=100 module
    while read -r module; do
        xz --decompress --stdout --force "$module" >"initrd/modules/$count.ko"
        count=$((count + 1))
    done < <(kmod_as modprobe --dirname "$PWD/image" --set-version "$release" --show-depends --all \
        virtio_pci virtio_blk crc32c_generic ext4 9pnet_virtio 9p |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
    cp "$(PATH=$tools/bin:$tools/usr/bin command -v busybox)" initrd/bin/
    install -m 755 "$project/scripts/guest.d/init.sh" initrd/init
    (cd initrd && find . | bin/busybox cpio -o -H newc >../out/initrd 2>/dev/null)
    cp "image/boot/vmlinuz-$release" out/vmlinuz
    mv out "$cache/$kernel"
}

# Each part appears by a rename, so an interrupted build leaves nothing that looks whole.
build_part() {
    [[ ! -e $cache/$1 ]] || return 0
    [[ $EUID == 0 ]] || die "building the guest needs root; run it with sudo"
    command -v apt-get >/dev/null || die "building the guest needs a Debian machine"
    (
        flock 9
        [[ ! -e $cache/$1 ]] || exit 0
        echo "scripts/guest: building $cache/$1" >&2
        rm -rf --one-file-system "$cache/partial"
        mkdir "$cache/partial"
        cd "$cache/partial" || exit
        PATH=$PATH:$tools/usr/bin:$tools/usr/sbin:$tools/sbin "$2"
        rm -rf --one-file-system "$cache/partial"
    ) 9>"$cache/lock"
}

build_guest() {
    mkdir -p "$cache"
    build_part tools build_tools
    build_part root.img build_root
    build_part "$kernel" build_kernel
}
