//! Maven's mirrors and repositories.

use super::{Login, Proof, Reader};
use anyhow::{Result, anyhow};
use roxmltree::{Document, Node};

/// These elements pass with all that is in them.
const LISTED: [&str; 7] = [
    "activation",
    "activeProfiles",
    "id",
    "mirrors",
    "pluginGroups",
    "pluginRepositories",
    "repositories",
];

impl Reader<'_> {
    pub fn maven(&mut self, text: &str) -> Result<String> {
        let document = Document::parse(text.trim_start())
            .map_err(|error| anyhow!("line {} is not valid XML; mend it", error.pos().row))?;
        for server in document.descendants().filter(|node| node.has_tag_name("server")) {
            let has_its_id = |node: &Node| {
                *node != server
                    && child(*node, "id").is_some_and(|id| Some(id) == child(server, "id"))
            };
            for url in
                document.descendants().filter(has_its_id).filter_map(|node| child(node, "url"))
            {
                self.log_in(&self.expand(url), self.proof_of(server));
            }
        }
        Ok(self.element(document.root_element(), false) + "\n")
    }

    fn proof_of(&self, server: Node) -> Proof {
        let text = |node, name| self.expand(child(node, name).unwrap_or_default());
        let headers = server.descendants().find(|node| node.has_tag_name("httpHeaders"));
        match headers.and_then(|headers| headers.first_element_child()) {
            Some(header) => Proof {
                header: text(header, "name").as_str().into(),
                template: "{key}".into(),
                secret: text(header, "value"),
            },
            None => Login::basic(&text(server, "username"), &text(server, "password")),
        }
    }

    fn element(&mut self, node: Node, is_listed: bool) -> String {
        let name = node.tag_name().name();
        let is_listed = is_listed || LISTED.contains(&name);
        let inner = match node.first_element_child() {
            _ if name == "servers" => return String::new(),
            _ if name == "proxies" => self.pass(name, "", false).unwrap_or_default(),
            Some(_) => node
                .children()
                .filter(Node::is_element)
                .map(|child| self.element(child, is_listed))
                .collect(),
            None => {
                let text = node.text().unwrap_or_default().trim();
                let text = if text.contains("${env.") {
                    self.expand(text)
                } else {
                    text.to_owned().into()
                };
                self.pass(name, &text, is_listed || text.is_empty())
                    .unwrap_or_default()
                    .replace('&', "&amp;")
                    .replace('<', "&lt;")
            }
        };
        if inner.is_empty() && name != "settings" {
            inner
        } else {
            format!("<{name}>{inner}</{name}>")
        }
    }
}

fn child<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    node.children().find(|child| child.has_tag_name(name))?.text().map(str::trim)
}
