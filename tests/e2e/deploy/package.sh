#!/bin/sh
# Run by deploy.rs in a throwaway root and network namespace, with the packages in /run.
set -eux
cd /run
wanted=/etc/systemd/system/multi-user.target.wants/nfmend.service
files() { find /etc /usr/bin /usr/share /lib/systemd /var/lib -maxdepth 4 -name '*nfmend*' | sort; }
# Indexing every man page after each step would take most of the time.
rm -f /var/lib/man-db/auto-update
dpkg --purge nfmend
before=$(files)

# Container images tell dpkg to leave manuals out.
dpkg --path-include='*' --install 1.deb
test -L $wanted
test -z "$(dpkg --verify nfmend)"
zcat /usr/share/man/man1/nfmend-pause.1.gz | grep -q DURATION
bash -c '. /usr/share/bash-completion/completions/nfmend; complete -p nfmend'
systemd-analyze verify --man=no /lib/systemd/system/nfmend.service

# The daemon needs no other program.
env -i /usr/bin/nfmend run &
daemon=$!
until nfmend status; do kill -0 $daemon; sleep 0.2; done
kill $daemon
wait $daemon

# An upgrade keeps the administrator's config, state and choice to disable the unit.
echo 'audit = true' >>/etc/nfmend/config.toml
rm $wanted
dpkg --install 2.deb
nfmend run --check-config | grep -qx 'audit = true'
test ! -L $wanted
test -e /var/lib/nfmend/state

dpkg --remove nfmend
test -e /etc/nfmend/config.toml
dpkg --purge nfmend
test "$(files)" = "$before"
echo clean
