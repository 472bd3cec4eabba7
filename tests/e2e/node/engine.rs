//! What the tests of Docker and Podman share. Each runs a container called `web`.

use super::image::Image;
use super::sandbox::Sandbox;
use crate::support::traffic::Responder;
use crate::support::*;

pub const PUBLISHED: u16 = 8088;
const OUTSIDE_PORT: u16 = 9000;

/// A container engine on a node.
pub struct Engine<'a> {
    /// Its command line's first words.
    command: &'a str,
    node: &'a Node,
    sandbox: &'a Sandbox,
    _outside: Responder,
}

/// With the page that `httpd -f -h /www` serves.
pub fn web_image(node: &Node) -> Image<'_> {
    let image = Image::new(node);
    image.copy(&node.write("index.html", "web"), "/www/index.html");
    image
}

impl<'a> Engine<'a> {
    pub fn new(command: &'a str, node: &'a Node, sandbox: &'a Sandbox) -> Self {
        let _outside = Responder::start(&node.client, "outside", OUTSIDE_PORT);
        Self { command, node, sandbox, _outside }
    }

    pub fn assert_works(&self, when: &str) {
        let published = format!("curl -sf -m 1 --noproxy '*' http://{}:{PUBLISHED}/", V4.node);
        wait_until(&format!("the published port {when}"), || {
            self.node.client.try_sh(&published).stdout == "web"
        });
        let call = format!("echo | busybox nc -w 1 {} {OUTSIDE_PORT}", V4.client);
        let egress = format!("{} exec web busybox sh -c '{call}'", self.command);
        wait_until(&format!("masqueraded egress {when}"), || {
            let mut client = self.sandbox.spawn("egress", &egress);
            client.wait();
            client.log().contains(&V4.node.to_string())
        });
    }

    /// `rules` lists the engine's rules.
    pub fn assert_survives_each_wipe(
        &self,
        iptables: Iptables,
        daemon: &Daemon,
        rules: impl Fn() -> Rules,
    ) {
        let before = rules();
        let mut wipes = vec![
            "iptables -F",
            "iptables -t nat -F",
            "iptables -t nat -F POSTROUTING",
            "for table in nat filter; do iptables -t $table -F; iptables -t $table -X; done",
            "printf '*nat\\nCOMMIT\\n*filter\\nCOMMIT\\n' | iptables-restore",
        ];
        wipes.extend(matches!(iptables, Iptables::Nft).then_some("nft flush ruleset"));
        for wipe in wipes {
            self.node.sh_as("firewall", wipe);
            eventually(&format!("the repair of `{wipe}`"), || before.same_as(&rules()));
            self.assert_works(&format!("after `{wipe}`"));
            daemon.wait_in_sync();
        }
    }
}
