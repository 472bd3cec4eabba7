//! A cluster's node with a real kubelet, containerd, the CNI plugins and kubeadm's kube-proxy pod.

use std::fs;
use std::ops::Deref;
use std::path::Path;

use serde_json::{Value, json};

use super::image::{Image, REGISTRY};
use super::sandbox::Sandbox;
use crate::cni::plugin_dir;
use crate::support::api::API_PORT;
use crate::support::process::locate;
use crate::support::wait::within;
use crate::support::{Cluster, Mode, POD_PORT, Process, V4, daemon};

pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const SYSTEM_PODS: &str = "/api/v1/namespaces/kube-system/pods";
const PROXY_DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
const EXTENSIONS: &str = "/usr/lib/*/xtables/*.so";
const POD_SUBNET: &str = "10.244.1.0/24";
/// How many seconds a pod may take to start or to go.
pub const POD_SECONDS: f64 = 120.0;

/// Answers as the test bed's own pods do, in one segment.
const PAGE: &str =
    "#!/bin/sh\nprintf 'HTTP/1.1 200 OK\\r\\n\\r\\n%s %s\\n' $HOSTNAME $REMOTE_ADDR\n";

/// Dereferences to its [`Cluster`], whose `proxy` is `None`: kube-proxy is a pod.
pub struct RealNode {
    programs: Vec<Process>,
    sandbox: Sandbox,
    cluster: Cluster,
}

impl RealNode {
    /// Returns once kube-proxy serves.
    pub fn start(mode: Mode) -> Self {
        let cluster = Cluster::without_proxy(mode);
        cluster.api.kubeconfig("admin");
        let mut node = Self { programs: Vec::new(), sandbox: Sandbox::new(&cluster), cluster };
        node.start_containerd();
        node.install_kube_proxy();
        node.start_controllers();
        node.start_kubelet();
        node.wait_for_pod(SYSTEM_PODS, "kube-proxy");
        node.wait_for_proxy_sync();
        node
    }

    fn launch(&mut self, name: &str, script: &str) {
        self.programs.push(self.sandbox.spawn(name, script));
    }

    fn import(&self, archive: &Path) {
        let archive = archive.display();
        self.sandbox.sh(&format!("ctr -n k8s.io images import '{archive}'; rm '{archive}'"));
    }

    fn start_containerd(&mut self) {
        let (dir, plugins) = (self.dir().display(), plugin_dir());
        let config = format!(
            r#"version = 2
            # It writes to /opt.
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{REGISTRY}/web:1"
            restrict_oom_score_adj = true
            cni.bin_dir = "{plugins}"
            cni.conf_dir = "{dir}/net.d""#
        );
        self.write("containerd.toml", config);
        let bridge = json!({
            "type": "bridge", "isDefaultGateway": true, "ipMasq": true,
            "ipam": {"type": "host-local", "subnet": POD_SUBNET},
        });
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge, portmap]});
        fs::create_dir(self.dir().join("net.d")).expect("a directory");
        self.write("net.d/pods.conflist", network.to_string());
        self.launch("containerd", "exec containerd --config containerd.toml");

        let image = Image::new(self);
        self.write("page", PAGE);
        self.sh("chmod +x page");
        image.copy(&self.dir().join("page"), "/www/cgi-bin/index.cgi");
        self.sandbox.sh("until ctr version; do sleep 0.1; done");
        self.import(&image.archive("web:1", &["sleep", "infinity"]));
    }

    /// kubeadm's DaemonSet, ConfigMap and RBAC, with an image of this machine's iptables.
    fn install_kube_proxy(&self) {
        let version = self.run(&["kubeadm", "version", "-o", "short"]).trim().to_owned();
        let image = Image::new(self);
        image.program(&locate("kube-proxy"), "/usr/local/bin/kube-proxy");
        image.program(&self.dir().join("bin/iptables"), "/usr/sbin/xtables");
        for tool in ["iptables", "ip6tables"] {
            for suffix in ["", "-save", "-restore"] {
                image.link("xtables", &format!("/usr/sbin/{tool}{suffix}"));
            }
        }
        for tool in ["nft", "ip", "ipset"] {
            image.program(&locate(tool), &format!("/usr/sbin/{tool}"));
        }
        image.libraries_of(EXTENSIONS);
        for file in self.sh(&format!("ls {EXTENSIONS} /etc/protocols")).lines() {
            image.copy(Path::new(file), file);
        }
        self.import(&image.archive(&format!("kube-proxy:{version}"), &[]));

        let kubeadm = "kubeadm.k8s.io/v1beta4";
        let documents = [
            json!({
                "apiVersion": kubeadm, "kind": "InitConfiguration",
                "localAPIEndpoint": {"advertiseAddress": V4.node},
            }),
            json!({
                "apiVersion": kubeadm, "kind": "ClusterConfiguration", "kubernetesVersion": version,
                "imageRepository": REGISTRY, "controlPlaneEndpoint": format!("127.0.0.1:{API_PORT}"),
            }),
            // The conntrack and OOM defaults would reach outside the node.
            json!({
                "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
                "mode": if self.mode() == Mode::Nftables { "nftables" } else { "iptables" },
                "clusterCIDR": V4.pod_cidr, "conntrack": {"maxPerCore": 0}, "oomScoreAdj": 0,
            }),
        ];
        self.write("kubeadm.yaml", documents.map(|document| document.to_string()).join("\n---\n"));
        self.sandbox.sh(
            "kubeadm init phase addon kube-proxy --config kubeadm.yaml --kubeconfig admin.kubeconfig",
        );

        // The pod is privileged, and must not load modules into the machine's kernel.
        let mut volumes =
            self.api.get(PROXY_DAEMON_SET)["spec"]["template"]["spec"]["volumes"].take();
        let mut all = volumes.as_array_mut().expect("volumes").iter_mut();
        let modules = all.find(|volume| volume["name"] == "lib-modules").expect("its modules");
        *modules = json!({"name": "lib-modules", "emptyDir": {}});
        self.api.patch(
            PROXY_DAEMON_SET,
            &json!({"spec": {"template": {"spec": {"volumes": volumes}}}}),
        );
    }

    fn start_controllers(&mut self) {
        let flags = "--kubeconfig=admin.kubeconfig --leader-elect=false --secure-port=0";
        self.launch("kube-scheduler", &format!("exec kube-scheduler {flags}"));
        let controllers =
            "daemonset,endpointslice,job,nodelifecycle,root-ca-cert-publisher,serviceaccount";
        let script = format!(
            "exec kube-controller-manager {flags} --controllers={controllers} --root-ca-file=api.crt"
        );
        self.launch("kube-controller-manager", &script);
    }

    fn start_kubelet(&mut self) {
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            // Where a sysctl of the machine differs, kubelet must fail rather than set it.
            "protectKernelDefaults": true, "oomScoreAdj": 0,
            "enableServer": false, "authorization": {"mode": "AlwaysAllow"},
            "authentication": {"webhook": {"enabled": false}},
            "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "failSwapOn": false,
            // The machine's disk and memory are none of its business.
            "localStorageCapacityIsolation": false, "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "0%"},
            "resolvConf": "", "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        });
        self.write("kubelet.json", config.to_string());
        // kubelet demands a memory hierarchy. It gets a read-only one that runc does not see.
        let script = format!(
            "exec unshare --mount --propagation=unchanged sh -ec '
             memory=/sys/fs/cgroup/memory
             mount --make-private /sys/fs/cgroup; mkdir $memory
             mount -t cgroup -o memory cgroup $memory; mount -o remount,bind,ro $memory
             exec kubelet --kubeconfig=admin.kubeconfig --config=kubelet.json --node-ip={}'",
            V4.node
        );
        self.launch("kubelet", &script);
    }

    /// With the state directory that [`crate::support::Netns::nfmend`] uses. Waits until it is ready.
    pub fn install_chart(&self) {
        let image = Image::new(self);
        image.program(Path::new(&daemon::binary()), "/usr/bin/nfmend");
        self.import(&image.archive("nfmend:test", &["/usr/bin/nfmend"]));
        self.sh(&format!(
            "helm install nfmend '{}/deploy/helm/nfmend' -n kube-system --kubeconfig admin.kubeconfig \
             --set image.repository={REGISTRY}/nfmend,image.tag=test,stateDir='{}' \
             --set hostBinaryDirectory='{}/host'",
            env!("CARGO_MANIFEST_DIR"),
            self.state_dir().display(),
            self.dir().display()
        ));
        self.wait_for_pod(SYSTEM_PODS, "nfmend");
    }

    /// Runs helm on the release of [`Self::install_chart`].
    pub fn helm(&self, words: &str) -> crate::support::Output {
        self.try_sh(&format!("helm {words} -n kube-system --kubeconfig admin.kubeconfig"))
    }

    /// As `kubectl exec` would. kubelet names a container's log after its id.
    pub fn exec(&self, pod: &str, command: &str) {
        self.sandbox.sh(&format!(
            "log=$(ls -t /var/log/containers/{pod}_*.log | head -1); id=${{log##*-}}
             ctr -n k8s.io tasks exec --exec-id test ${{id%.log}} {command} </dev/null"
        ));
    }

    /// Runs a pod, labelled `app=NAME`, that answers with its name.
    #[track_caller]
    pub fn add_pod(&self, name: &str, host_port: u16) {
        let container = json!({
            "name": "web", "image": format!("{REGISTRY}/web:1"),
            "command": ["httpd", "-f", "-h", "/www", "-p", format!("0.0.0.0:{POD_PORT}")],
            "ports": [{"containerPort": POD_PORT, "hostPort": host_port}],
        });
        let spec = json!({"containers": [container], "terminationGracePeriodSeconds": 1});
        let metadata = json!({"name": name, "labels": {"app": name}});
        self.api.post(PODS, &json!({"metadata": metadata, "spec": spec}));
        self.wait_for_pod(PODS, name);
    }

    /// The full name of a ready pod whose name starts so.
    #[track_caller]
    pub fn wait_for_pod(&self, pods: &str, prefix: &str) -> String {
        within(POD_SECONDS, &format!("the pod {prefix}"), || {
            let list = self.api.get(pods);
            for pod in list["items"].as_array().expect("a list") {
                let name = pod["metadata"]["name"].as_str().expect("a name");
                if name.starts_with(prefix)
                    && pod["status"]["containerStatuses"][0]["ready"] == true
                {
                    return Ok(name.to_owned());
                }
            }
            Err(format!("{:#?}\n{}", self.warnings(), self.pod_logs()))
        })
    }

    /// Returns once kubelet has stopped the pod and torn down its network.
    #[track_caller]
    pub fn delete_pod(&self, pods: &str, name: &str) {
        let path = format!("{pods}/{name}");
        self.api.delete(&path);
        within(POD_SECONDS, &format!("the end of {name}"), || {
            match self.api.request("GET", &path, &Value::Null) {
                Err(error) if error.contains("not found") => Ok(()),
                other => Err(format!("{other:?}")),
            }
        });
    }

    /// Waits for the first sync of the kube-proxy that is running now.
    pub fn wait_for_proxy_sync(&self) {
        within(60.0, "kube-proxy's first sync", || {
            let name = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";
            let syncs = self.proxy_metrics().values(name, &[]);
            if syncs.len() == 2 && syncs.iter().all(|&time| time > 0.0) {
                Ok(())
            } else {
                Err(self.pod_logs())
            }
        });
    }

    /// How each container's log ends.
    pub fn pod_logs(&self) -> String {
        self.try_sh("tail -n 20 var-log/pods/*/*/*.log").stdout
    }

    /// Every Event of the type Warning, as `REASON: MESSAGE`.
    pub fn warnings(&self) -> Vec<String> {
        let list = self.api.get("/api/v1/events?fieldSelector=type%3DWarning");
        let events = list["items"].as_array().expect("a list").iter();
        events.map(|event| format!("{}: {}", event["reason"], event["message"])).collect()
    }
}

impl Deref for RealNode {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
