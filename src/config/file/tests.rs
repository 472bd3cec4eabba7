use super::*;
use crate::model::key::{Backend, Family, Kind, Scope};
use crate::model::owner::covered;

const SAMPLE: &str = r#"poll_interval = "2 seconds"
kubeconfig = "kubeconfig"
sysctls = ["net/ipv4/conf/eth0.7/forwarding"]

[[owner]]
name = "flannel"
writers = ["flanneld"]
chains = ["FLANNEL-*"]
tables = ["ip flannel-ipv4"]
routes = [{ to = "10.5.0.0/16" }]
ip_rules = [{ priority = 512 }]
"#;

fn parsed(text: impl AsRef<[u8]>) -> Result<Config, FileError> {
    parse(text.as_ref(), Path::new("/etc/nfmend"))
}

#[test]
fn an_empty_file_gives_the_defaults() {
    assert_eq!(parsed(""), Ok(Config::default()));
    assert_eq!(parsed("listen = ''\nproxy_lag = ''"), Ok(Config::default()));
}

#[test]
fn a_declared_owner_claims_what_it_lists_and_no_more() {
    let Config { settings, api } = parsed(SAMPLE).unwrap();
    assert_eq!(settings.poll_interval, Duration::from_secs(2));
    assert_eq!(settings.sysctls, ["net.ipv4.conf.eth0/7.forwarding"]);
    assert_eq!(api.kubeconfig, Some("/etc/nfmend/kubeconfig".into()));
    let owner = &settings.owners[0];
    assert!(!owner.profile.resident);
    for (backend, table, kind, name, claimed) in [
        (Backend::IptablesLegacy, "nat", Kind::Chain, "FLANNEL-POSTRTG", true),
        (Backend::IptablesNft, "nat", Kind::Chain, "DOCKER", false),
        (Backend::Nftables, "flannel-ipv4", Kind::Set, "any", true),
        (Backend::Nftables, "other", Kind::Chain, "FLANNEL-X", false),
        (Backend::Route, "", Kind::Route, "10.5.3.0/24", true),
        (Backend::Route, "", Kind::Route, "10.0.0.0/8", false),
        (Backend::Route, "", Kind::IpRule, "512", true),
        (Backend::Route, "", Kind::IpRule, "5120", false),
    ] {
        let key = Scope::new(backend, Family::Ipv4, table).key(kind, name);
        assert_eq!(covered(&owner.claims, &key), claimed, "{key}");
    }
}

#[test]
fn other_systems_text_files_read_the_same() {
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin = [b"# caf\xe9\n", SAMPLE.as_bytes()].concat();
    for bytes in [windows.into_bytes(), wide, latin, SAMPLE.replace('\n', "\r").into_bytes()] {
        assert_eq!(parsed(bytes).unwrap(), parsed(SAMPLE).unwrap());
    }
}

#[test]
fn a_mistake_is_told_with_its_line_and_its_mend() {
    let owner = |rest: &str| format!("[[owner]]\nname = \"x\"\n{rest}");
    for (text, line, mend) in [
        ("\npol_interval = \"1s\"".to_owned(), 2, "nearest valid key is `poll_interval`"),
        ("[[owners]]".into(), 1, "nearest valid key is `owner`"),
        ("[owner]\nname = \"x\"".into(), 1, "[[owner]]"),
        ("```toml\naudit = true\n```".into(), 1, "code fence"),
        ("audit: true".into(), 1, "key = value"),
        ("poll_interval = 5".into(), 1, "\"5s\""),
        ("poll_interval = 5s".into(), 1, "in quotes"),
        ("poll_interval = \"0s\"".into(), 1, "too short"),
        ("audit = \"yes\"".into(), 1, "true or false"),
        ("standby = \"always\"".into(), 1, "\"on-demand\" (up from"),
        ("standby = [true]".into(), 1, "not a standby mode"),
        ("standby = on-demand".into(), 1, "\"on-demand\" in quotes"),
        ("listen = \"10293\"".into(), 1, "127.0.0.1:10293"),
        ("must_work = [\"kube-dns\"]".into(), 1, "NAMESPACE/NAME"),
        (format!("must_work = [{}]", "\"a/b\",".repeat(17)), 1, "at most 16"),
        ("sysctls = [\"kernel.sysrq\"]".into(), 1, "network sysctl"),
        ("sysctls = [\"net/../kernel/sysrq\"]".into(), 1, "network sysctl"),
        ("resync_command = \"systemctl restart kube-proxy\"".into(), 1, "write a list"),
        (owner("chain = [\"A\"]"), 3, "nearest valid key is `chains`"),
        (owner("audit = true"), 3, "above the first [[owner]]"),
        (owner(""), 1, "nothing to guard"),
        (owner("chains = [\"*\"]"), 3, "built-in chain INPUT"),
        (owner("chains = [\"KUBE-*\"]"), 3, "KUBE-PROXY-CANARY"),
        (owner("rules = [\"-A MINE -j DROP\"]"), 3, "built-in chain"),
        (owner("mode = \"restore\""), 3, "restore-only"),
        (owner("routes = [{}]"), 3, "`to`, `table` or both"),
        (owner("tables = [\"ipv4 x\"]"), 3, "not a family"),
        (owner("routes = [{ to = \"10.5/16\" }]"), 3, "not a prefix"),
        (owner("chains = [\"A\"]\n").repeat(2), 4, "twice"),
    ] {
        let error = parsed(&text).unwrap_err().to_string();
        assert!(error.starts_with(&format!("line {line}: ")) && error.contains(mend), "{error}");
    }
}

#[test]
fn neither_the_settings_nor_a_mistake_show_a_secret() {
    for text in [
        "resync_command = ['curl', '-H', 'Bearer S3', 'https://u:S3@h/?S3']",
        "resync_command = ['curl -H S3']",
        "resync_command = 'curl -H S3'",
        "resync_command = curl -H S3",
        "resync_command = [\n'curl',\n'--token=S3' '-v']",
        "resync_command = [“curl”, “S3”]",
        "resync_command: curl S3=a",
        "resync_comand = ['S3']",
        "api_server = 'https://u:S3@h:6443'",
        "api_server = 'u:S3@h h'",
    ] {
        let shown =
            parsed(text).map_or_else(|it| it.to_string(), |it| crate::config::describe(&it));
        assert!(!shown.contains("S3"), "{shown}");
    }
}

#[test]
fn a_huge_key_or_value_is_cut_and_the_mend_stays() {
    let huge = "x".repeat(500_000);
    for (text, end) in [
        (format!("{huge} = 1"), "the nearest valid key is"),
        (format!("proxy_lag = '{huge}'"), "or \"1h 30m\""),
        (format!("trace_from = ['{huge}']"), "in `trace_from`"),
    ] {
        let error = parsed(text).unwrap_err().to_string();
        assert!(error.len() < 500 && error.contains(end), "{error}");
    }
}

#[test]
fn a_built_in_owner_can_be_given_another_writer() {
    let config = parsed("[[owner]]\nname = \"kube-proxy\"\nwriters = [\"proxy\"]").unwrap();
    let owners = config.settings.all_owners();
    assert!(owners[0].writers.contains(&"proxy".to_owned()));
}

#[test]
fn mangled_files_never_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let mut bytes = SAMPLE.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
        }
        fuzz(&bytes);
    }
}

#[test]
fn the_shipped_file_shows_the_true_defaults() {
    let lines = include_str!("../../../deploy/config.toml").lines();
    let is_setting = |line: &&str| !line.starts_with(' ') || line.starts_with("  ");
    let settings: Vec<_> =
        lines.filter_map(|line| line.strip_prefix('#')).filter(is_setting).collect();
    assert!(settings.len() > 15);
    assert_eq!(parsed(settings.join("\n")), Ok(Config::default()));
}

#[test]
fn what_check_config_prints_reads_back_the_same() {
    let config = parsed(SAMPLE).unwrap();
    assert_eq!(parsed(crate::config::describe(&config)), Ok(config));
}

#[test]
fn each_standby_mode_is_read_and_printed() {
    for (typed, mode, printed) in [
        ("true", StandbyMode::KeptUp, "true"),
        ("false", StandbyMode::Never, "false"),
        ("'false'", StandbyMode::Never, "false"),
        ("'on-demand'", StandbyMode::OnDemand, "\"on-demand\""),
        ("'On_Demand'", StandbyMode::OnDemand, "\"on-demand\""),
        ("'auto'", StandbyMode::Auto, "\"auto\""),
        ("''", StandbyMode::Auto, "\"auto\""),
    ] {
        let config = parsed(format!("standby = {typed}")).unwrap();
        assert_eq!(config.settings.standby, mode, "{typed}");
        assert!(crate::config::describe(&config).contains(&format!("standby = {printed}\n")));
    }
}
