//! Ways to break kube-proxy's rules with the stock tools.

use super::netns::Netns;
use super::proxy::Mode;

pub struct Damage {
    pub script: String,
    /// The drift kind that its incident must have, where only one is right.
    pub kind: Option<&'static str>,
}

fn damage(kind: &'static str, script: impl Into<String>) -> Damage {
    Damage { script: script.into(), kind: Some(kind).filter(|kind| !kind.is_empty()) }
}

/// The chain of `default/web:p`.
pub const WEB_CHAIN: &str = "KUBE-SVC-446JGJO3FXDO7OFC";
pub const WEB_NFT_CHAIN: &str = "service-X546UWPH-default/web/tcp/p";

/// Takes away the one rule that all traffic from outside passes.
pub fn lose_one_rule(mode: Mode) -> &'static str {
    match mode {
        Mode::Nftables => "nft flush chain ip kube-proxy nat-prerouting",
        _ => {
            "iptables -t nat -D PREROUTING -m comment --comment 'kubernetes service portals' \
              -j KUBE-SERVICES"
        }
    }
}

/// Deletes the rule for `web`'s cluster IP with `iptables` or `ip6tables`, wherever it stands.
pub fn unlist_web(tool: &str) -> String {
    format!(
        "{tool} -w -t nat -D KUBE-SERVICES $({tool} -w -t nat -nL KUBE-SERVICES --line-numbers |
           sed -n 's/ *{WEB_CHAIN}.*//p')"
    )
}

/// Deletes everything, canaries included.
pub fn wipe(mode: Mode) -> &'static str {
    match mode {
        Mode::Nftables => "nft delete table ip kube-proxy; nft delete table ip6 kube-proxy",
        // A chain that is already back in use cannot be deleted.
        _ => {
            "for tool in iptables ip6tables; do for table in nat filter mangle; do \
              $tool -t $table -F; $tool -t $table -X || true; done; done"
        }
    }
}

/// One commit each, that does not depend on the Services present, and keeps the canaries.
pub fn single(mode: Mode) -> Vec<Damage> {
    let mut all = vec![damage("", lose_one_rule(mode))];
    for (tool, family) in [("iptables", "ip"), ("ip6tables", "ip6")] {
        if mode == Mode::Nftables {
            all.extend(single_nftables(family));
        } else {
            all.extend(single_iptables(tool));
        }
    }
    all
}

/// A name that kube-proxy could have given to an endpoint's chain.
pub const RENAMED_CHAIN: &str = "KUBE-SEP-AAAAAAAAAAAAAAAA";

fn single_iptables(tool: &str) -> Vec<Damage> {
    let nat = |kind, arguments: &str| damage(kind, format!("{tool} -t nat {arguments}"));
    vec![
        nat("flushed", "-F"),
        damage("flushed", format!("{tool} -F")),
        nat("flushed", &format!("-F {WEB_CHAIN}")),
        nat("", "-F POSTROUTING"),
        nat("deleted", "-D KUBE-SERVICES 1"),
        nat("added", "-I KUBE-SERVICES -j RETURN"),
        nat("replaced", "-R KUBE-POSTROUTING 1 -j RETURN"),
        nat("", &format!("-E KUBE-MARK-MASQ {RENAMED_CHAIN}")),
        damage("added", format!("{tool} -A KUBE-FORWARD -j DROP")),
    ]
}

fn single_nftables(family: &str) -> Vec<Damage> {
    let nft = |kind, command: &str| {
        damage(kind, format!("nft '{}'", command.replace('%', &format!("{family} kube-proxy"))))
    };
    let port = "% service-nodeports { tcp . 30000";
    vec![
        nft("deleted", "delete table %"),
        nft("flushed", "flush table %"),
        nft("flushed", &format!("flush chain % {WEB_NFT_CHAIN}")),
        nft("flushed", "flush map % service-ips"),
        nft("flushed", "flush set % nodeport-ips"),
        nft("deleted", "flush chain % nat-output; delete chain % nat-output"),
        nft("", &format!("delete element {port} }}")),
        nft("", &format!("delete element {port} }}; add element {port} : drop }}")),
        nft("added", "add element % service-nodeports { udp . 31999 : drop }"),
        nft("added", "insert rule % services return"),
        nft("added", "add chain % extra { type filter hook forward priority 0; policy drop; }"),
        nft("added", "add set % extra { type inet_service; elements = { 1, 2 }; }"),
        nft("attribute", "add chain % filter-forward { policy drop; }"),
        nft("attribute", "add table % { flags dormant; }"),
        nft("", "rename chain % masquerading renamed"),
    ]
}

pub const EDITS: [&str; 6] = ["flush", "delete", "insert", "append", "replace", "reorder"];

/// A script that makes one of [`EDITS`] in every chain that the node has now, and so in every
/// Service shape. It is good for one use, because a repair changes the rules' handles.
pub fn everywhere(netns: &Netns, mode: Mode, edit: &str) -> String {
    if mode == Mode::Nftables {
        let commands = ["ip", "ip6"].map(|family| edit_nftables(netns, family, edit)).concat();
        return format!("nft -f {}", netns.write("damage.nft", commands).display());
    }
    let rules = netns.kube_rules();
    let mut script = String::new();
    for (tool, family) in [("iptables", "ip"), ("ip6tables", "ip6")] {
        let mut input = String::new();
        for table in ["filter", "nat"] {
            input += &format!("*{table}\n");
            for (name, lines) in &rules.0 {
                let chain = name.strip_prefix(&format!("{family} {table} KUBE-"));
                let (Some(chain), Some(first)) = (chain, lines.first()) else { continue };
                input += &match edit {
                    "flush" => format!("-F KUBE-{chain}\n"),
                    "delete" => format!("-D KUBE-{chain} {}\n", lines.len()),
                    "insert" => format!("-I KUBE-{chain} -j RETURN\n"),
                    "append" => format!("-A KUBE-{chain} {first}\n"),
                    "replace" => format!("-R KUBE-{chain} {} -j RETURN\n", lines.len()),
                    _ => format!("-D KUBE-{chain} 1\n-A KUBE-{chain} {first}\n"),
                };
            }
            input += "COMMIT\n";
        }
        let file = netns.write(&format!("damage.{tool}"), input);
        script += &format!("{tool}-restore --noflush {}\n", file.display());
    }
    script
}

fn edit_nftables(netns: &Netns, family: &str, edit: &str) -> String {
    let listing = netns.sh(&format!("nft --handle --stateless list table {family} kube-proxy"));
    let (mut commands, mut chain) = (String::new(), None);
    for line in listing.lines() {
        let Some((text, handle)) = line.trim().split_once(" # handle ") else { continue };
        match text.split(' ').collect::<Vec<_>>()[..] {
            ["chain", name, "{"] => chain = Some(format!("{family} kube-proxy {name}")),
            [kind @ ("set" | "map"), name, "{"] if edit == "flush" => {
                commands += &format!("flush {kind} {family} kube-proxy {name}\n");
            }
            [_, .., "{"] => chain = None,
            // The first rule of a chain.
            _ => {
                let Some(chain) = chain.take() else { continue };
                let delete = format!("delete rule {chain} handle {handle}\n");
                commands += &match edit {
                    "flush" => format!("flush chain {chain}\n"),
                    "delete" => delete,
                    "insert" => format!("insert rule {chain} return\n"),
                    "append" => format!("add rule {chain} {text}\n"),
                    "replace" => format!("replace rule {chain} handle {handle} return\n"),
                    _ => format!("{delete}add rule {chain} {text}\n"),
                };
            }
        }
    }
    commands
}
