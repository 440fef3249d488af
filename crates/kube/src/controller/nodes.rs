//! Gives each node its assignment. The API server says which node is asking.

use super::Controller;
use crate::{
    assignment::{CONTROLLER, NODES, PATH},
    server::{Answer, HEALTH, Server},
};
use anyhow::{Context, Result, ensure};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use http::{Request, StatusCode, header};
use hyper::body::Incoming;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, api::PostParams};
use lru::LruCache;
use rustls::{ServerConfig, crypto::aws_lc_rs};
use rustls_pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use std::{
    cell::RefCell,
    hash::{DefaultHasher, Hash, Hasher},
    net::{IpAddr, Ipv4Addr},
    num::{NonZeroU32, NonZeroUsize},
    rc::Rc,
    sync::Arc,
    time::Duration,
};
use tokio::time::{self, Instant};

const PORT: u16 = 8443;
const TLS_DIRECTORY: &str = "/etc/egress-tls";
/// Twice the nodes that a cluster can have.
const MAX_NODES: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// After this a node is answered though nothing has changed, so that it can tell that the controller lives.
const HOLDING_TIME: Duration = Duration::from_secs(20);
/// For this long a token is not reviewed again.
const REVIEW_TIME: Duration = Duration::from_secs(120);
const NODE_NAME: &str = "authentication.kubernetes.io/node-name";

/// So that no caller can have the controller flood the API server.
const REVIEWS_FOR_EACH_CALLER: Quota =
    Quota::per_second(NonZeroU32::MIN).allow_burst(NonZeroU32::new(20).unwrap());

struct Reviews {
    /// The node of each token, and when that was found out.
    passed: LruCache<String, (String, Instant)>,
    limits: LruCache<IpAddr, DefaultDirectRateLimiter>,
}

impl Controller {
    pub(super) async fn serve_nodes(self: Rc<Self>) -> Result<()> {
        let chain = CertificateDer::pem_file_iter(format!("{TLS_DIRECTORY}/tls.crt"))?
            .collect::<Result<_, _>>()?;
        let key = PrivateKeyDer::from_pem_file(format!("{TLS_DIRECTORY}/tls.key"))?;
        let tls = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let tls = Arc::new(
            tls.with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, key)?,
        );
        let address = (Ipv4Addr::UNSPECIFIED, PORT).into();
        let server = Server { address, tls: Some(tls.into()), max_connections: MAX_NODES.get() };
        let reviews = RefCell::new(Reviews {
            passed: LruCache::sparse(MAX_NODES),
            limits: LruCache::sparse(MAX_NODES),
        });
        server.serve(async move |request| self.answer(request, &reviews).await).await
    }

    async fn answer(&self, request: Request<Incoming>, reviews: &RefCell<Reviews>) -> Answer {
        match request.uri().path() {
            HEALTH => return (StatusCode::OK, String::new()),
            PATH => {}
            _ => return (StatusCode::NOT_FOUND, String::new()),
        }
        let node = match self.node_of(&request, reviews).await {
            Ok(node) => node,
            Err(error) => return (StatusCode::FORBIDDEN, format!("{error:#}")),
        };
        match self.next_assignment(&node, request.uri().query().unwrap_or_default()).await {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")),
        }
    }

    async fn node_of(
        &self,
        request: &Request<Incoming>,
        reviews: &RefCell<Reviews>,
    ) -> Result<String> {
        let token =
            request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token =
            token.and_then(|value| value.strip_prefix("Bearer ")).context("there is no token")?;
        if let Some((node, _)) =
            reviews.borrow_mut().passed.get(token).filter(|(_, at)| at.elapsed() < REVIEW_TIME)
        {
            return Ok(node.clone());
        }
        let caller = *request.extensions().get::<IpAddr>().context("the caller has no address")?;
        let limit = || RateLimiter::direct(REVIEWS_FOR_EACH_CALLER);
        let has_room = reviews.borrow_mut().limits.get_or_insert(caller, limit).check().is_ok();
        ensure!(has_room, "too many tokens have come from {caller}");
        let spec =
            TokenReviewSpec { token: Some(token.into()), audiences: Some(vec![CONTROLLER.into()]) };
        let review = TokenReview { spec, ..TokenReview::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await?;
        let status = review.status.unwrap_or_default();
        let user = status.user.unwrap_or_default();
        let account = format!("system:serviceaccount:{}:{NODES}", self.client.default_namespace());
        ensure!(
            status.authenticated == Some(true)
                && status.audiences.iter().flatten().any(|audience| audience == CONTROLLER)
                && user.username == Some(account),
            "the token is not one that {NODES} was given for {CONTROLLER}"
        );
        let node = user
            .extra
            .and_then(|mut extra| extra.remove(NODE_NAME)?.pop())
            .context("the token is of no node")?;
        reviews.borrow_mut().passed.put(token.into(), (node.clone(), Instant::now()));
        Ok(node)
    }

    async fn next_assignment(&self, node: &str, known: &str) -> Result<String> {
        let mut own = {
            let mut changed_on = self.changed_on.borrow_mut();
            // Nodes come and go.
            if changed_on.len() >= MAX_NODES.get() {
                changed_on.retain(|_, sender| !sender.is_closed());
            }
            changed_on.entry(node.into()).or_default().subscribe()
        };
        let deadline = Instant::now() + HOLDING_TIME;
        loop {
            let mut assignment = self.cluster.borrow_mut().assignment(node);
            let mut hasher = DefaultHasher::new();
            serde_json::to_string(&assignment)?.hash(&mut hasher);
            assignment.version = hasher.finish().to_string();
            if assignment.version != known || Instant::now() >= deadline {
                return Ok(serde_json::to_string(&assignment)?);
            }
            tokio::select! {
                _ = own.changed() => {}
                () = time::sleep_until(deadline) => {}
            }
        }
    }
}
