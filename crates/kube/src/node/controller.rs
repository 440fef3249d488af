//! Asks the controller for this node's assignment, again and again.

use crate::assignment::{Assignment, CONTROLLER, PATH};
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, Config};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use std::{net::SocketAddr, rc::Rc, time::Duration};
use tokio::{sync::watch, time};

/// Where the chart mounts the node's token and the controller's certificate.
const DIRECTORY: &str = "/etc/egress-controller";
/// The controller answers within 20 seconds, even if nothing changes.
const SILENCE: Duration = Duration::from_secs(30);
const CONNECT_TIME: Duration = Duration::from_secs(2);
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(2);

pub type Assigned = Option<Rc<Assignment>>;

pub async fn follow(cluster: Client, assign: watch::Sender<Assigned>) -> Result<()> {
    let (mut pause, mut last_failure, mut controller) = (MIN_PAUSE, String::new(), None);
    loop {
        let known = assign.borrow().as_ref().map(|last| last.version.clone()).unwrap_or_default();
        let ask = async {
            let controller = match &controller {
                Some(controller) => controller,
                None => &*controller.insert(connect(&cluster).await?),
            };
            let request = http::Request::get(format!("{PATH}?{known}")).body(Vec::new())?;
            // The library would log a body that it cannot parse, and this one has keys.
            let text = controller.request_text(request).await?;
            serde_json::from_str::<Assignment>(&text).ok().context("it is of another version")
        };
        match time::timeout(SILENCE, ask).await.context("it does not answer").flatten() {
            Ok(assignment) => {
                if assignment.version != known {
                    assign.send_replace(Some(assignment.into()));
                }
                (pause, last_failure) = (MIN_PAUSE, String::new());
            }
            Err(error) => {
                let failure = format!("cannot ask the controller, so new pods wait: {error:#}");
                if failure != last_failure {
                    egress_sys::warn(&failure);
                }
                // Its certificate or its address may have changed.
                controller = None;
                time::sleep(pause).await;
                (pause, last_failure) = (MAX_PAUSE.min(pause * 2), failure);
            }
        }
    }
}

/// The node's own resolvers do not know the cluster's names, so the Service's address comes from the API server.
async fn connect(cluster: &Client) -> Result<Client> {
    let service = Api::<Service>::default_namespaced(cluster.clone()).get(CONTROLLER).await?;
    let address =
        service.spec.and_then(|spec| spec.cluster_ip).context("its Service has no address")?;
    let mut config =
        Config::new(format!("https://{}", SocketAddr::new(address.parse()?, 443)).parse()?);
    config.root_cert =
        Some(vec![CertificateDer::from_pem_file(format!("{DIRECTORY}/ca.crt"))?.to_vec()]);
    config.tls_server_name = Some(CONTROLLER.into());
    config.auth_info.token_file = Some(format!("{DIRECTORY}/token"));
    config.connect_timeout = Some(CONNECT_TIME);
    Ok(config.try_into()?)
}
