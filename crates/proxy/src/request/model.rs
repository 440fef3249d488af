//! Sends a request to a model, and has the tokens of its answer counted.

use super::{
    Handler, ResponseBody,
    response::{self, Watch},
};
use crate::{
    inspect::{LISTENING_TIME, ModelCall},
    upstream::{Outbound, RequestBody, Upstream},
};
use egress_net::{ForwardError, UpstreamErrorKind};
use http::{Response, request::Parts};
use std::{pin::pin, rc::Rc};
use tokio::{sync::oneshot, time::timeout};

impl<U: Upstream + 'static> Handler<U> {
    pub(super) async fn ask_model(
        self: Rc<Self>,
        call: ModelCall,
        outbound: Outbound,
        watch: Option<Watch>,
        head: Parts,
        mut body: RequestBody,
    ) -> Result<Response<ResponseBody>, ForwardError> {
        let (context, is_under_budget) = (call.context().clone(), call.is_under_budget());
        let own = context.clone();
        let exchange = async move {
            let response = self.upstream.send(&outbound, head, &mut body, &own).await?;
            let response = response::pass_on(response, watch, &own).await?;
            Ok(response::tapped(response, |head| call.tap(head)))
        };
        if !is_under_budget {
            return exchange.await;
        }
        // The provider charges for an answer that nobody has waited for, so this outlasts the worker.
        let (mut sender, answer) = oneshot::channel();
        tokio::task::spawn_local(async move {
            let mut exchange = pin!(exchange);
            tokio::select! {
                response = &mut exchange => drop(sender.send(response)),
                () = sender.closed() => {
                    if context.revocation().is_none() && context.has_been_sent() {
                        drop(timeout(LISTENING_TIME, exchange).await);
                    }
                }
            }
        });
        answer.await.map_err(|error| UpstreamErrorKind::Terminated.because(error))?
    }
}
