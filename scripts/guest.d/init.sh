#!/bin/busybox sh
# shellcheck shell=sh
# The guest's initrd: mounts the disks and the job's folder, then starts the real PID 1.
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*.ko; do insmod "$module"; done
for _ in $(seq 100); do [ -b /dev/vdb ] || sleep 0.1; done
mount -t ext4 /dev/vda /root
mkdir -p /root/job /root/usr/lib/modules
mount -t ext4 -o ro /dev/vdb /root/usr/lib/modules
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 job /root/job
mount --move /dev /root/dev
exec switch_root /root "${guest_init:?}"
