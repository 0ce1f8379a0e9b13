-- Insert (channel, key, value) here, in the same transaction as the change that the row announces.
-- `deltafan outbox` publishes each transaction as one version per channel, and then deletes its rows.
CREATE TABLE deltafan_outbox (
    channel          text NOT NULL,
    key              text NOT NULL,
    value            bytea,  -- NULL deletes the key; for text, use convert_to(your_text, 'UTF8')
    message          text,   -- an optional note for the channel's history

    -- Leave the rest to their defaults.
    id               bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    transaction_id   xid8 NOT NULL DEFAULT pg_current_xact_id(),
    idempotency_key  uuid NOT NULL DEFAULT gen_random_uuid(),
    created_at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    set_aside_reason text    -- why the row can never be published; set it to NULL to try again
);

CREATE INDEX ON deltafan_outbox (id) WHERE set_aside_reason IS NULL;
CREATE INDEX ON deltafan_outbox (transaction_id, channel, id) WHERE set_aside_reason IS NULL;
CREATE INDEX ON deltafan_outbox (channel, id) WHERE set_aside_reason IS NOT NULL;
