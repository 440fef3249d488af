//! The steps of one request: admit it, put in the keys, send it, and hand back the answer.

use super::{
    ResponseBody, Searches,
    admission::{self, Admitted},
    deep_range::DeepRange,
    links::LinkFinder,
    local_response,
    response::{self, Watch},
    signing, websocket,
};
use crate::{
    context::{Downstream, RequestContext, Subject},
    inspect::{ModelCall, mcp},
    leak::range::Asked,
    upstream::{Pools, RequestBody, Upstream},
};
use egress_net::ForwardError;
use egress_policy::{Host, verify_targets};
use http::{HeaderValue, Method, Request, Response, Version, header, request::Parts};
use hyper::body::{Body, Incoming};
use std::{convert::Infallible, pin::pin, rc::Rc, sync::Arc};
use tracing::debug;

/// Serves the requests of one shard.
pub struct Handler<U = Pools> {
    pub upstream: U,
    pub searches: Arc<Searches>,
}

impl<U: Upstream + 'static> Handler<U> {
    /// The request counts as open from this call on, even before the future is polled.
    pub fn handle(
        self: &Rc<Self>,
        downstream: &Rc<Downstream>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<ResponseBody>, Infallible>> + use<U> {
        let (head, body) = request.into_parts();
        let subject = Subject::Request(head.method.clone(), head.uri.clone());
        self.clone().answer(head, body, RequestContext::new(downstream.clone(), subject))
    }

    async fn answer(
        self: Rc<Self>,
        head: Parts,
        body: Incoming,
        context: Rc<RequestContext>,
    ) -> Result<Response<ResponseBody>, Infallible> {
        let mut body = RequestBody::new(body, &head.headers, &context);
        let (is_http1, is_head) = (head.version < Version::HTTP_2, head.method == Method::HEAD);
        let forwarded = context.unless_revoked(pin!(self.forward(head, &mut body, &context))).await;
        let mut response = forwarded.unwrap_or_else(|failure| {
            context.failed(&failure);
            let mut response =
                local_response::explain(&failure, context.host.get(), &context.scanner());
            // The body may or may not follow, so the connection ends. A client that was not told would use it again.
            if is_http1 && body.is_awaited() {
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            response
        });
        // Over HTTP/2 hyper would send it, and the client would see a broken stream and no refusal.
        if is_head && let ResponseBody::Own(text) = response.body_mut() {
            *text = Default::default();
        }
        debug!(request = context.id, status = response.status().as_u16(), "answering");
        context.status.set(Some(response.status()));
        Ok(response)
    }

    async fn forward(
        self: &Rc<Self>,
        mut head: Parts,
        body: &mut RequestBody,
        context: &Rc<RequestContext>,
    ) -> Result<Response<ResponseBody>, ForwardError> {
        let has_body = !body.is_end_stream();
        let admitted = match admission::admit(&mut head, has_body, context) {
            Err(refusal) => Box::pin(context.appeal(refusal))
                .await
                .and_then(|()| admission::admit(&mut head, has_body, context)),
            admitted => admitted,
        };
        let Admitted { mut outbound, mut watch, is_websocket, read_only_post } = admitted?;
        if matches!(&outbound.target.host, Host::Name(name) if name.as_str() == verify_targets::ALLOWED)
        {
            return Ok(local_response::greet(head.uri.path(), context));
        }
        if !context.scanner().is_empty() {
            body.search_for_secrets(&head.headers)?;
        }
        if let Some(post) = read_only_post {
            Box::pin(admission::check_read_only_post(
                post,
                &mut outbound,
                &mut head,
                body,
                context,
            ))
            .await?;
        }
        let mut list_filter = None;
        if outbound.permit.is_for_mcp() {
            match Box::pin(mcp::admit(&mut outbound, &mut head, body, context)).await {
                Ok(filter) => list_filter = filter,
                Err(refused) => return local_response::for_mcp(refused, context),
            }
        } else if outbound.permit.would_deny().is_some() {
            Box::pin(mcp::learn(&head, body, context)).await?;
        }
        let mut call = None;
        if let Some(terms) =
            context.config.keyring.model_key(&outbound.permit, &outbound.target.host, &head)?
        {
            call = Box::pin(ModelCall::admit(
                terms,
                &outbound,
                is_websocket,
                &mut head,
                body,
                context,
            ))
            .await?
            .map(Box::new);
        }

        let (keyring, links) = (&context.config.keyring, &context.downstream.shard.sandbox.links);
        let injected = keyring.inject(&outbound.permit, &outbound.target, links, &mut head).await?;
        context.credential.set(injected.credential);
        let link_finder = LinkFinder::new(&head, &outbound, context);
        // A reload while its body was awaited has judged it only as a read, and with no key.
        if read_only_post.is_some() {
            context.check_again()?;
        }
        body.read_if_small().await?;
        // A trailer could carry the key that the headers may not, or what the body may not.
        if !outbound.permit.needs_one_of().is_empty() || outbound.is_read {
            body.drop_trailers();
        }
        let signing = injected.signing.as_deref();
        if let Some(signing) = signing {
            Box::pin(signing::sign(signing, &mut head, &outbound, body)).await?;
        }

        if is_websocket {
            return Box::pin(websocket::open(
                &self.upstream,
                &outbound,
                watch,
                head,
                call,
                context,
            ))
            .await;
        }
        if let Some(call) = call.filter(|_| !outbound.is_read) {
            return Box::pin(self.clone().ask_model(
                *call,
                outbound,
                watch,
                head,
                std::mem::take(body),
            ))
            .await;
        }
        let response = match &mut watch {
            Some(Watch { range: Asked::Bytes(range) })
                if outbound.is_read && range.may_skip_start() =>
            {
                let deep = DeepRange {
                    handler: self,
                    range: *range,
                    outbound: &outbound,
                    head,
                    body,
                    signing,
                    context,
                };
                let response;
                (response, *range) = Box::pin(deep.fetch()).await?;
                response
            }
            _ => self.upstream.send(&outbound, head, body, context).await?,
        };
        let response = match link_finder {
            Some(finder) => {
                Box::pin(finder.pass_on(response, &outbound.target, watch, context)).await?
            }
            None => response::pass_on(response, watch, context).await?,
        };
        Ok(response::tapped(response, |head| list_filter?.tap(head, context)))
    }
}
