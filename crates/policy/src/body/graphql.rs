//! A request to a GraphQL endpoint.

use apollo_parser::{Parser, cst::Definition};
use serde::{Deserialize, de::IgnoredAny};

/// The parser recurses, and its tree takes memory for each token.
const MAX_DEPTH: usize = 100;
const MAX_TOKENS: usize = 200_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    query: String,
    #[serde(rename = "variables")]
    _variables: Option<IgnoredAny>,
    #[serde(rename = "operationName")]
    _operation_name: Option<String>,
}

impl Request {
    /// Every operation counts, not just the one that is named to run.
    pub fn only_reads(self) -> bool {
        let tree =
            Parser::new(&self.query).recursion_limit(MAX_DEPTH).token_limit(MAX_TOKENS).parse();
        let reads = |definition| match definition {
            Definition::OperationDefinition(operation) => {
                operation.operation_type().is_none_or(|kind| kind.query_token().is_some())
            }
            other => matches!(other, Definition::FragmentDefinition(_)),
        };
        // Parsers differ on whether a lone carriage return ends a comment, and on where a block string ends.
        let is_ambiguous =
            self.query.replace("\r\n", "").contains('\r') || self.query.contains(r#"""""#);
        !is_ambiguous && tree.errors().len() == 0 && tree.document().definitions().all(reads)
    }
}
