"""The store's tables. A change is a new entry at the end of MIGRATIONS; the entries before it never change."""

APPLICATION_ID = 0x57425247  # "WBRG"

MIGRATIONS = (
    """
    CREATE TABLE records (
        id      INTEGER PRIMARY KEY AUTOINCREMENT,
        shelf   TEXT NOT NULL,      -- retention counts each shelf by itself, so that passes never push out a failure
        ordinal INTEGER NOT NULL,   -- the record's number on its shelf
        time_ns INTEGER NOT NULL,
        kind    TEXT NOT NULL,
        engine  TEXT NOT NULL,
        caller  TEXT NOT NULL,
        summary TEXT NOT NULL,
        verdict INTEGER NOT NULL,   -- weighbridge.v1.Verdict
        report  BLOB                -- weighbridge.v1.Report, deflated
    );
    CREATE INDEX records_by_shelf ON records (shelf, ordinal);
    CREATE INDEX records_by_engine ON records (engine, id);
    CREATE INDEX records_by_kind ON records (kind, id);

    CREATE TABLE resets (
        record_id  INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE,
        engine     TEXT NOT NULL,
        request_id TEXT NOT NULL,
        state      TEXT NOT NULL,
        details    TEXT NOT NULL    -- JSON
    );
    CREATE INDEX resets_by_request ON resets (engine, request_id);
    CREATE INDEX pending_resets ON resets (engine) WHERE state = 'pending';

    CREATE TABLE snapshots (
        record_id INTEGER PRIMARY KEY,
        engine    TEXT NOT NULL,
        name      TEXT NOT NULL,
        id        TEXT NOT NULL,
        processes TEXT NOT NULL,    -- JSON: each rank's process id
        UNIQUE (engine, name)
    );
    CREATE TABLE fingerprints (
        record_id INTEGER NOT NULL REFERENCES snapshots ON DELETE CASCADE,
        rank      INTEGER NOT NULL,
        document  BLOB NOT NULL,
        PRIMARY KEY (record_id, rank)
    );

    CREATE TABLE manifests (
        record_id INTEGER PRIMARY KEY,
        run       TEXT NOT NULL,
        version   TEXT NOT NULL,
        digest    TEXT NOT NULL,
        document  BLOB NOT NULL,
        UNIQUE (run, version)
    );

    CREATE TABLE ranks (
        engine   TEXT NOT NULL,
        rank     INTEGER NOT NULL,
        restarts INTEGER NOT NULL,
        hello    BLOB NOT NULL,     -- weighbridge.v1.Hello
        PRIMARY KEY (engine, rank)
    );
    """,
    """
    CREATE TABLE publications (
        record_id INTEGER PRIMARY KEY REFERENCES manifests ON DELETE CASCADE,
        time_ns   INTEGER NOT NULL  -- zero where version 1 no longer had the manifest's record
    );
    INSERT INTO publications SELECT record_id, ifnull(time_ns, 0) FROM manifests LEFT JOIN records ON id = record_id;

    CREATE TABLE guards (
        id       INTEGER PRIMARY KEY AUTOINCREMENT,
        engine   TEXT NOT NULL,
        selector TEXT NOT NULL,
        run      TEXT NOT NULL,
        guard    BLOB NOT NULL,     -- weighbridge.v1.Guard
        UNIQUE (engine, selector)
    );

    CREATE TABLE incidents (
        id          INTEGER PRIMARY KEY,
        engine      TEXT NOT NULL,
        open        INTEGER NOT NULL,
        incident    BLOB NOT NULL,  -- weighbridge.v1.Incident, without its request ids
        state       BLOB NOT NULL,  -- JSON: its faults, and how far its repair has come
        request_ids BLOB            -- JSON, deflated
    );
    CREATE INDEX incidents_by_engine ON incidents (engine, id);

    CREATE TABLE notices (
        id   INTEGER PRIMARY KEY AUTOINCREMENT,
        body BLOB NOT NULL          -- JSON that the webhook has yet to take
    );

    CREATE TABLE standings (
        engine   TEXT PRIMARY KEY,
        standing BLOB NOT NULL      -- JSON
    );
    CREATE TABLE quarantines (
        engine     TEXT PRIMARY KEY,
        quarantine BLOB NOT NULL    -- JSON
    );
    """,
)

VERSION = len(MIGRATIONS)
