//! Listing the issued tokens.

use std::sync::Arc;

use deltafan_api::{Refusal, TokenInfo, TokenList, TokensQuery, page_rows};

use super::authority::Authority;
use super::record::{Issued, decode};
use super::records::Records;

/// One page of the tokens that match the query, in the order of their ids.
pub(super) async fn page(
    authority: &Arc<Authority>,
    records: &Records,
    query: TokensQuery,
) -> Result<TokenList, Refusal> {
    let limit = page_rows(query.limit);
    // An id with a zero byte added is the first key after that id.
    let from = query.after.map(|id| id + "\0").unwrap_or_default();
    let mut pages = records.pages_from(&from);
    let mut tokens: Vec<TokenInfo> = Vec::new();
    // Reading one token more than the limit shows whether another page follows.
    while tokens.len() <= limit
        && let Some(rows) = pages.next().await?
    {
        let is_visible = records.visibility();
        let edge = query.edge.clone();
        let add_matches = authority.with_revoked(move |revoked| {
            for row in rows {
                let record: Issued = decode(&row.value)?;
                if tokens.len() <= limit
                    && is_visible(&record)
                    && query.role.is_none_or(|role| role == record.claims.role)
                    && (edge.is_none() || edge == record.claims.edge)
                {
                    tokens.push(record.describe(revoked));
                }
            }
            Ok::<_, Refusal>(tokens)
        });
        tokens = add_matches.await?;
    }
    let has_more = tokens.len() > limit;
    tokens.truncate(limit);
    let next = if has_more { tokens.last().map(|last| last.id.clone()) } else { None };
    Ok(TokenList { next, tokens })
}
