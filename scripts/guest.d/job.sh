# shellcheck shell=bash
# Runs inside the guest, as PID 1 or as a systemd unit: the command, then power off.
export HOME=/root PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin NFMEND_TEST_SLOWDOWN=10

if [[ $$ == 1 ]]; then
    mount -t proc proc /proc
    mount -t sysfs sys /sys
    mount -t tmpfs run /run
    mount -t cgroup2 cgroup /sys/fs/cgroup
    ln -s /proc/self/fd /dev/fd
    hostname guest
    ip link set lo up
fi

# Go programs take many short sleeps, and each costs the emulator a switch of page tables.
echo 5000000 >/proc/$$/timerslack_ns

share() {
    mkdir -p "$2"
    mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro "$1" "$2"
}

# shellcheck source=/dev/null
(source /job/command) </dev/null >>/job/output 2>&1
echo $? >/job/status
sync
echo o >/proc/sysrq-trigger
sleep 60
