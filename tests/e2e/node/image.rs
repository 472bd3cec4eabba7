//! Container images made of this machine's programs, so that no registry is needed.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::Netns;
use crate::support::process::locate;

/// No such host can exist, so a missing image is never pulled.
pub const REGISTRY: &str = "images.invalid";

/// An image being put together.
pub struct Image<'a> {
    netns: &'a Netns,
    dir: PathBuf,
}

impl<'a> Image<'a> {
    /// With busybox, whose `sleep` also serves as the pause container.
    pub fn new(netns: &'a Netns) -> Self {
        let image = Self { netns, dir: netns.fresh_path("image") };
        image.program(&locate("busybox"), "/bin/busybox");
        for applet in ["sh", "sleep", "httpd", "cp", "mv"] {
            image.link("/bin/busybox", &format!("/bin/{applet}"));
        }
        image
    }

    /// Where a path of the image is for now. Its directory exists.
    fn place(&self, path: &str) -> PathBuf {
        let place = PathBuf::from(format!("{}/root{path}", self.dir.display()));
        fs::create_dir_all(place.parent().expect("a parent")).expect("a directory");
        place
    }

    pub fn copy(&self, from: &Path, to: &str) {
        fs::copy(from, self.place(to)).unwrap_or_else(|error| panic!("{from:?}: {error}"));
    }

    pub fn link(&self, target: &str, name: &str) {
        symlink(target, self.place(name)).expect(name);
    }

    /// Adds a program and the libraries that it needs.
    pub fn program(&self, from: &Path, to: &str) {
        self.copy(from, to);
        self.libraries_of(&format!("'{}'", from.display()));
    }

    /// Adds the libraries that the files of a shell pattern need.
    pub fn libraries_of(&self, files: &str) {
        // ldd fails on a static program, which needs nothing.
        let needs = self.netns.try_sh(&format!("ldd {files}")).stdout;
        let paths = needs.split_whitespace().filter(|word| word.starts_with('/'));
        for library in paths.filter(|path| !path.ends_with(':')).collect::<BTreeSet<_>>() {
            let library = Path::new(library);
            let name = library.file_name().expect("a name").display();
            let is_loader = name.to_string().starts_with("ld-");
            let to = if is_loader { library.display().to_string() } else { format!("/lib/{name}") };
            self.copy(library, &to);
        }
    }

    pub fn root(&self) -> PathBuf {
        self.dir.join("root")
    }

    /// Packs it in the format of `docker save`, as `REGISTRY/name`.
    pub fn archive(self, name: &str, entrypoint: &[&str]) -> PathBuf {
        let dir = self.dir.display();
        let sum = self.netns.sh(&format!("cd '{dir}'; tar -C root -cf layer .; sha256sum layer"));
        let config = json!({
            "os": "linux",
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{sum:.64}")]},
            "config": {"Entrypoint": entrypoint, "Env": ["PATH=/usr/sbin:/usr/bin:/bin"]},
        });
        let tags = [format!("{REGISTRY}/{name}")];
        let manifest = json!([{"Config": "config", "Layers": ["layer"], "RepoTags": tags}]);
        for (file, content) in [("config", config), ("manifest.json", manifest)] {
            fs::write(self.dir.join(file), content.to_string()).expect(file);
        }
        self.netns
            .sh(&format!("cd '{dir}'; tar -cf image manifest.json config layer; rm -r root layer"));
        self.dir.join("image")
    }
}
