# For scripts/release, which defines nfmend_version, nfmend_release and nfmend_files: the unpacked
# Debian package, so that the two hold the same.
Name: nfmend
Version: %{nfmend_version}
Release: %{nfmend_release}
Summary: Watchdog that restores a Kubernetes node's routing rules
License: Apache-2.0
Suggests: iptables
Suggests: nftables

# Stripping would make the binary differ from the release's other copies.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

%description
nfmend remembers the rules that kube-proxy, kubelet and CNI plugins wrote.
When anything else wipes or edits them, it puts them back in milliseconds
and tells Prometheus.

%install
cp -a "%{nfmend_files}/." "%{buildroot}"
cd "%{buildroot}"
mv lib usr/lib
mv usr/share/zsh/vendor-completions usr/share/zsh/site-functions
rm usr/share/doc/nfmend/copyright
install -Dm644 "%{_sourcedir}/LICENSE" -t usr/share/licenses/nfmend

%post
# A first install enables the unit; an upgrade keeps the administrator's choice.
if [ "$1" = 1 ]; then
  systemctl --quiet enable nfmend.service || true
fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
  if [ "$1" = 1 ]; then
    systemctl start nfmend.service || true
  else
    systemctl try-restart nfmend.service || true
  fi
fi

%preun
if [ "$1" = 0 ]; then
  systemctl --quiet disable nfmend.service || true
  if [ -d /run/systemd/system ]; then
    systemctl stop nfmend.service || true
  fi
fi

%postun
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
fi

%files
%dir /etc/nfmend
%config(noreplace) /etc/nfmend/config.toml
/usr/bin/nfmend
/usr/lib/systemd/system/nfmend.service
/usr/share/bash-completion/completions/nfmend
/usr/share/fish/vendor_completions.d/nfmend.fish
/usr/share/zsh/site-functions/_nfmend
/usr/share/nfmend
%doc /usr/share/doc/nfmend
%doc /usr/share/man/man1/nfmend*
%license /usr/share/licenses/nfmend
