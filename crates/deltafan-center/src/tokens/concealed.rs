//! The join tokens of relays below parents, which come without their signatures.

use deltafan_link::{Hello, ParentKey, Proof};
use deltafan_server::token::{Claims, MAX_TOKEN_BYTES, Signer, TokenError};

use super::Tokens;

impl Tokens {
    /// The whole token, if the hello proves that its relay showed it to the parent with this key.
    pub(crate) fn reveal(&self, hello: &Hello, parent: Option<ParentKey>) -> Result<String, TokenError> {
        let claims = Claims::unverified(&hello.token).ok().filter(|_| hello.token.len() <= MAX_TOKEN_BYTES);
        let named = claims.ok_or(TokenError::Invalid)?.update_key;
        let key = self.authority.ring().signing_keys().into_iter().find(|key| key.update_key() == named);
        let token = Signer::new(&key.ok_or(TokenError::UnknownKey)?).complete(&hello.token);
        let (token, parent) = token.zip(parent).ok_or(TokenError::Invalid)?;
        let is_proved = hello.joining.proof == Some(Proof::conceal(&token, &parent).1.passed_up());
        is_proved.then_some(token).ok_or(TokenError::Invalid)
    }
}
