-- The guarded operations on PostgreSQL. A client calls `ckpt_call` once, so no lock outlasts a round trip.
-- `store/requests.py` words the requests, and `operations.py` has the same steps in Python.
-- Writers of a run lock its row first, and then links. Boundaries and heartbeats lock only links.
--
-- PostgreSQL sets up each statement and expression anew in each transaction, at a cost for each column that it names.
-- So a row is read as one value and not with `*`, and an UPDATE names only what may have changed. A request leaves out
-- what is empty, and one test passes over all that is rare. Replies are `json`, which is quicker to build than `jsonb`.

-- Returns a link queued under the epoch that it has. In no state that leads here does it have a lease.
CREATE OR REPLACE FUNCTION ckpt_queued(link ckpt_links, now float8, grace float8, due_at float8)
RETURNS ckpt_links LANGUAGE plpgsql AS $$
BEGIN
  link.awaits := NULL; link.needs := NULL;
  link.state := 'QUEUED'; link.sends := 0; link.send_failures := 0; link.queued_at := now; link.due_at := due_at;
  link.send_at := CASE WHEN due_at > now THEN due_at ELSE now + grace END; link.sent_at := NULL; link.resend_at := NULL;
  RETURN link;
END $$;

-- Returns whether only a rewind or a redo can make a run go on.
CREATE OR REPLACE FUNCTION ckpt_has_ended(run ckpt_runs) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
  RETURN run.state IN ('SUCCESS', 'UNDONE') OR (run.state = 'IGNORED' AND run.links_waiting = 0);
END $$;

-- Returns a run's record with new notices, for the caller to save. With an event, this makes the next revision.
CREATE OR REPLACE FUNCTION ckpt_revised(run ckpt_runs, event ckpt_events, notices jsonb, now float8, grace float8)
RETURNS ckpt_runs LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  was text := run.state;
  listed text := run.listing;
  told_of text;
BEGIN
  IF event.action IS NOT NULL THEN
    run.revision := run.revision + 1; run.updated_at := now;
    run.told := CASE WHEN run.links_failure = 0 THEN '[]' WHEN was = 'FAILURE' THEN run.continuations ELSE run.told END;
    IF run.ended_by IS NULL AND (run.links_started > 0 OR (run.links_queued > 0 AND NOT run.cancelled)) THEN
      run.state := 'STARTED';
    ELSE
      run.state := CASE
        WHEN run.ended_by IS NOT NULL OR 0 = run.links_pending + run.links_queued + run.links_waiting + run.links_parked
          + run.links_failure + run.links_ignored THEN CASE WHEN run.undo IS NULL THEN 'SUCCESS' ELSE 'UNDONE' END
        WHEN run.blocked > 0 AND run.checks = 0 AND NOT run.cancelled THEN 'WAITING'
        WHEN run.links_parked > 0 THEN 'PARKED' WHEN run.cancelled THEN 'REVOKED'
        WHEN run.links_failure > 0 THEN 'FAILURE' WHEN run.links_ignored > 0 THEN 'IGNORED' ELSE 'WAITING' END;
      IF run.watched AND run.links_started = 0 THEN notices := notices || '[["idle", ""]]'; END IF;
    END IF;
    INSERT INTO ckpt_events (run_pk, revision, at, {event columns}) VALUES (run.pk, run.revision, now, {event values});
  END IF;
  IF run.state <> was THEN
    IF run.reply_to IS NOT NULL THEN notices := notices || '[["state", ""]]'; END IF;
    IF was = 'STARTED' AND run.links_failure > 0 AND run.shares_errbacks THEN
      notices := notices || jsonb_build_array(jsonb_build_array('shared errbacks', run.state_revision::text));
    END IF;
    IF was IN ('SUCCESS', 'UNDONE') THEN run.trusted_since := now; END IF;
    run.state_revision := run.revision;
    FOR told_of IN SELECT json_array_elements_text(run.continuations) LOOP
      IF run.state IN ('SUCCESS', 'REVOKED') OR (run.state = 'FAILURE' AND (run.told::jsonb ? told_of) IS NOT TRUE) THEN
        notices := notices
          || jsonb_build_array(jsonb_build_array(CASE run.state WHEN 'SUCCESS' THEN 'success' ELSE 'stop' END, told_of));
      END IF;
    END LOOP;
    IF run.state = 'SUCCESS' THEN run.continuations := '[]'; END IF;
  END IF;
  IF notices <> '[]' THEN
    run.notices := run.notices::jsonb || (
      SELECT jsonb_agg(jsonb_build_array(n -> 0, run.revision, n -> 1, now + grace, 0))
      FROM jsonb_array_elements(notices) AS n);
    run.notice_at := least(run.notice_at, now + grace);
  END IF;
  run.listing := CASE WHEN run.pruned IS NULL THEN run.state ELSE 'PRUNED' END;
  IF run.listing = 'STARTED' THEN
    run.shelf := NULL; run.shelved_at := NULL;
  ELSE
    run.shelf := CASE
      WHEN run.pruned IS NOT NULL THEN CASE run.pruned WHEN 'begun' THEN 'own' END
      WHEN NOT ckpt_has_ended(run) OR run.links_started + run.doubts > 0 OR run.notice_at IS NOT NULL THEN NULL
      WHEN run.retention IS NOT NULL THEN 'own' WHEN run.delivery IS NULL THEN 'run' ELSE 'task' END;
    run.shelved_at := CASE WHEN run.shelf IS NOT NULL
      THEN run.updated_at + CASE WHEN run.pruned IS NULL THEN coalesce(run.retention, 0) ELSE 60 END END;
  END IF;
  run.changed_minute := CASE WHEN floor(run.updated_at / 60) > floor(run.created_at / 60) AND run.pruned IS NULL
    THEN floor(run.updated_at / 60) END;
  IF (listed = 'SUCCESS') <> (run.listing = 'SUCCESS') THEN
    INSERT INTO ckpt_counts (namespace, name, amount)
    VALUES (run.namespace, 'SUCCESS', CASE listed WHEN 'SUCCESS' THEN -1 ELSE 1 END);
  END IF;
  RETURN run;
END $$;

-- Gives a value in base64, or a join's list of them, and takes its size from `room`. Stops once that is below 0.
CREATE OR REPLACE FUNCTION ckpt_value(run_pk bigint, name text, kind text, INOUT room bigint, OUT value json)
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  last_part int;
  data bytea;
  link record;
  member text;
  members json[];
  gathered record;
BEGIN
  LOOP
    SELECT v.part, v.data INTO last_part, data FROM ckpt_values AS v
    WHERE (v.run_pk, v.link, v.kind) = (run_pk, name, kind) ORDER BY v.part DESC;
    EXIT WHEN FOUND OR kind <> 'result';
    SELECT l.replaced_by, CASE WHEN l.kind = 'join' THEN CASE WHEN l.immutable THEN '[]' ELSE l.after END END AS members
    INTO link FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run_pk, name);
    IF link.members IS NOT NULL THEN
      members := '{}';
      FOR member IN SELECT json_array_elements_text(link.members) LOOP
        gathered := ckpt_value(run_pk, member, kind, room); room := gathered.room;
        EXIT WHEN room < 0;
        members := array_append(members, gathered.value);
      END LOOP;
      value := to_json(members);
      RETURN;
    END IF;
    EXIT WHEN link.replaced_by IS NULL;
    name := link.replaced_by;
  END LOOP;
  IF last_part > 0 THEN
    SELECT room - sum(length(v.data)) INTO room FROM ckpt_values AS v WHERE (v.run_pk, v.link, v.kind) = (run_pk, name, kind);
    SELECT string_agg(v.data, '' ORDER BY v.part) INTO data FROM ckpt_values AS v
    WHERE (v.run_pk, v.link, v.kind) = (run_pk, name, kind) AND room >= 0;
  ELSE
    room := room - greatest(length(data), 64);
  END IF;
  IF room >= 0 THEN value := to_json(encode(coalesce(data, ''), 'base64')); END IF;
END $$;

-- Returns a link's arguments and then the results before them, or NULL if they come to more than `room` bytes.
CREATE OR REPLACE FUNCTION ckpt_inputs(link ckpt_links, room bigint) RETURNS json LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  kind text;
  sources jsonb := link.after;
  gathered record;
  inputs json[];
BEGIN
  SELECT v.kind INTO kind FROM ckpt_values AS v
  WHERE (v.run_pk, v.link) = (link.run_pk, link.name) AND v.kind IN ('retry', 'retry keywords') ORDER BY v.kind;
  gathered := ckpt_value(link.run_pk, link.name, coalesce(kind, 'call'), room);
  inputs := ARRAY[gathered.value];
  FOR i IN 0 .. jsonb_array_length(sources) - 1 LOOP
    EXIT WHEN gathered.room < 0 OR link.immutable OR kind = 'retry';
    gathered := ckpt_value(link.run_pk, sources ->> i, 'result', gathered.room);
    inputs := array_append(inputs, gathered.value);
  END LOOP;
  RETURN CASE WHEN gathered.room >= 0 THEN to_json(inputs) END;
END $$;

-- Starts an attempt if the ticket is the link's newest and the link is queued, and gives the link. The reply is NULL if not.
CREATE OR REPLACE FUNCTION ckpt_claim(INOUT run ckpt_runs, request jsonb, now float8, OUT reply json, OUT started ckpt_links)
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  claim jsonb := request -> 'claim';
  ticket jsonb := claim -> 'ticket';
  name text := ticket ->> 'link';
  lease_end float8 := now + (claim -> 'lease')::float8;
  may_start bool := (claim -> 'has_run')::bool OR NOT (run.cancelled OR run.ended_by IS NOT NULL);
  found_link record;
  is_repeat bool := false;
  event ckpt_events;
  next_link json;
BEGIN
  IF run.guarded THEN
    PERFORM FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, name) AND may_start AND {ticket fits}
      AND l.asked_at IS NULL AND l.revisit IS NULL AND NOT (claim -> 'has_run')::bool
      AND now - greatest(l.due_at, CASE run.checks WHEN 0 THEN run.checked_at END, 0) >= (claim ->> 'stale_after')::float8;
    IF FOUND THEN reply := '"late"'; RETURN; END IF;
  END IF;
  UPDATE ckpt_links AS l SET version = l.version + 1, state = 'STARTED', lease_until = lease_end,
    token = claim ->> 'token', holder = claim ->> 'holder', worker = claim ->> 'worker', lane = ticket ->> 'lane',
    crash_limit = (claim -> 'crash_limit')::int, awaits = NULL, needs = NULL, send_at = NULL, sent_at = NULL, resend_at = NULL,
    -- A check of its inputs is no attempt.
    attempts = CASE l.revisit WHEN 'check' THEN l.attempts ELSE l.attempts + 1 END,
    started_at = CASE l.revisit WHEN 'check' THEN l.started_at ELSE now END,
    finished_at = CASE l.revisit WHEN 'check' THEN l.finished_at END,
    spent = CASE l.revisit WHEN 'check' THEN l.spent ELSE coalesce(l.spent, l.attempts > 0) END,
    redelivered = CASE l.revisit WHEN 'check' THEN l.redelivered ELSE coalesce(l.redelivered, l.crashes > 0) END,
    park_on_crash = CASE l.revisit WHEN 'check' THEN l.park_on_crash ELSE coalesce((claim ->> 'park_on_crash')::bool, l.park_on_crash) END
  WHERE (l.run_pk, l.name) = (run.pk, name) AND may_start AND {ticket fits} RETURNING l INTO found_link;
  IF FOUND THEN
    started := found_link.l;
    run.links_queued := run.links_queued - 1; run.links_started := run.links_started + 1;
    IF started.doubt IS NOT NULL THEN run.doubts := run.doubts - 1; END IF;
    IF claim ->> 'fused_at' IS NOT NULL THEN run.fused := run.fused::jsonb || jsonb_build_object(started.holder, name); END IF;
    event.action := CASE started.revisit WHEN 'check' THEN 'checking' ELSE 'started' END;
    event.who := started.worker; event.link := name; event.attempt := started.attempts;
    run := ckpt_revised(run, event, '[]', now, 0);
  ELSE
    UPDATE ckpt_links AS l SET version = l.version + 1, lease_until = lease_end
    WHERE (l.run_pk, l.name, l.token) = (run.pk, name, claim ->> 'token') RETURNING l INTO found_link;
    IF NOT FOUND THEN RETURN; END IF;
    started := found_link.l; is_repeat := true;
  END IF;
  IF (ticket -> 'fuse')::bool AND started.successors ->> 1 IS NULL THEN
    name := started.successors ->> 0;
    SELECT json_build_array(l, encode(v.data, 'base64')) INTO next_link FROM ckpt_links AS l, ckpt_values AS v
    WHERE (l.run_pk, l.name) = (run.pk, name) AND l.state = 'PENDING'
      AND (v.run_pk, v.link, v.kind, v.part) = (run.pk, name, 'call', 0)
      AND CASE l.kind WHEN 'join' THEN false ELSE l.after ->> 1 IS NULL END
      AND length(v.data) <= (request -> 'inline_limit')::int;
  END IF;
  reply := json_build_array(run, started, is_repeat, next_link, (SELECT m FROM ckpt_restores AS m WHERE m.namespace = run.namespace));
END $$;

-- Stores a running attempt's write. Returns NULL if its token has lost the link, or a later write has come first.
CREATE OR REPLACE FUNCTION ckpt_save_boundary(request jsonb, data bytea) RETURNS json LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  name text := request ->> 'link';
  number bigint := request -> 'number';
  lease float8 := request -> 'lease';
  link ckpt_links;
  boundary ckpt_boundaries;
  mark ckpt_restores;
  halted bool;
  now float8;
BEGIN
  link := (SELECT l FROM ckpt_links AS l
    WHERE (l.run_pk, l.name) = ((SELECT r.pk FROM ckpt_runs AS r WHERE {named run}), name) FOR UPDATE);
  SELECT r.cancelled OR r.ended_by IS NOT NULL INTO halted FROM ckpt_runs AS r
  WHERE r.pk = link.run_pk AND r.format <= (request -> 'format')::int AND r.pruned IS NULL AND r.damage IS NULL;
  IF NOT FOUND OR link.token IS DISTINCT FROM request ->> 'token' OR link.writes < (request -> 'writes')::bigint
      OR link.writes > number THEN
    RETURN NULL;
  END IF;
  now := date_part('epoch', clock_timestamp());
  SELECT * INTO mark FROM ckpt_restores AS m WHERE m.namespace = link.namespace;
  IF request ? 'marked_at' THEN
    IF link.writes IS DISTINCT FROM number AND ((halted AND request #>> '{boundary,state}' = 'open')
        OR (request -> 'marked_at')::float8 <> CASE WHEN mark.is_set THEN mark.at ELSE 0 END) THEN
      RETURN json_build_array(now, halted, false, CASE WHEN mark.at >= 0 THEN mark END);
    END IF;
  END IF;
  link := jsonb_populate_record(link, request -> 'fields');
  IF link.lease_until < now + lease * 0.75 THEN link.lease_until := now + lease; END IF;
  UPDATE ckpt_links AS l SET version = l.version + 1, lease_until = link.lease_until, {boundary fields} WHERE l.pk = link.pk;
  IF request ? 'boundary' THEN
    boundary := jsonb_populate_record(boundary, request -> 'boundary');
    IF request ? 'duration' THEN boundary.until := now + (request -> 'duration')::float8; END IF;
    DELETE FROM ckpt_boundaries AS b WHERE (b.run_pk, b.link, b.name) = (link.run_pk, boundary.link, boundary.name);
    INSERT INTO ckpt_boundaries (run_pk, part, data, at, {boundary columns})
    VALUES (link.run_pk, 0, data, coalesce(boundary.at, now), {boundary values});
  END IF;
  RETURN json_build_array(now, halted, true, CASE WHEN mark.at >= 0 THEN mark END);
END $$;

-- Returns whether the run has a signal for a wait with this digest, or the link has one of its own.
CREATE OR REPLACE FUNCTION ckpt_has_signal(run_pk bigint, awaited text, link text) RETURNS bool LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
  RETURN EXISTS (SELECT FROM ckpt_boundaries AS b WHERE (b.run_pk, b.link, b.name) = (run_pk, '#signals', awaited))
    OR EXISTS (SELECT FROM ckpt_boundaries AS b WHERE (b.run_pk, b.link, b.name) = (run_pk, link, '#signal ' || awaited));
END $$;

-- Returns whether a write's preconditions hold, and locks the links that it depends on.
CREATE OR REPLACE FUNCTION ckpt_may_change(run ckpt_runs, request jsonb, now float8) RETURNS bool LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  guards jsonb := coalesce(request -> 'guards', '[]');
  name text;
  link record;
BEGIN
  IF request ? 'expect' THEN
    IF NOT to_jsonb(run) @> (request -> 'expect') THEN RETURN false; END IF;
  END IF;
  IF (request -> 'if_not_ended')::bool AND ckpt_has_ended(run) THEN RETURN false; END IF;
  FOR i IN 0 .. jsonb_array_length(guards) - 1 LOOP
    name := guards -> i ->> 0;
    SELECT l.state, l.epoch, l.dropped, l.attempts, l.writes, l.task_id, l.token, l.spent, l.lease_until > now AS is_leased
    INTO link FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, name) FOR UPDATE;
    IF NOT (FOUND AND to_jsonb(link) @> (guards -> i -> 1))
        OR (link.is_leased AND request -> 'ending' -> 'if_lapsed' = 'true' AND name = request -> 'ending' ->> 'link') THEN
      RETURN false;
    END IF;
  END LOOP;
  IF request ? 'signal' THEN
    RETURN NOT ckpt_has_signal(run.pk, request ->> 'signal', request ->> 'signal_link');
  ELSIF request ? 'taken' THEN
    RETURN NOT EXISTS (
      SELECT jsonb_array_elements(request -> 'taken') EXCEPT
      SELECT jsonb_build_array(n -> 0, n -> 1, n -> 2) FROM json_array_elements(run.notices) AS n WHERE (n ->> 3)::float8 <= now);
  END IF;
  RETURN true;
END $$;

-- Stores the parts of a write that a link's commit seldom has. Returns the run with its new fields and notices.
CREATE OR REPLACE FUNCTION ckpt_store_rare_parts(run ckpt_runs, request jsonb, data bytea, now float8)
RETURNS ckpt_runs LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  one jsonb;
BEGIN
  IF request ? 'added' THEN
    INSERT INTO ckpt_links (run_pk, namespace, position, {link columns})
    SELECT run.pk, run.namespace, run.size + l.position, {added columns}
    FROM jsonb_populate_record(NULL::ckpt_links, request -> 'defaults') AS defaults,
      jsonb_populate_recordset(defaults, request -> 'added') AS l
    ON CONFLICT (run_pk, name) DO UPDATE SET position = excluded.position, {new plan};
    run.size := run.size + (request -> 'positions')::int;
  END IF;
  IF request ? 'terms' THEN
    INSERT INTO ckpt_terms (run_pk, kind, name, namespace, created_at)
    SELECT run.pk, term ->> 0, term ->> 1, run.namespace, run.created_at FROM jsonb_array_elements(request -> 'terms') AS term
    ON CONFLICT DO NOTHING;
  END IF;
  IF request ? 'boundaries' THEN
    FOR one IN SELECT jsonb_array_elements(request -> 'boundaries') WHERE NOT request ? 'new' LOOP
      DELETE FROM ckpt_boundaries AS b WHERE (b.run_pk, b.link, b.name) = (run.pk, one ->> 'link', one ->> 'name');
    END LOOP;
    INSERT INTO ckpt_boundaries (run_pk, part, data, at, {boundary columns})
    SELECT run.pk, 0, substr(data, (given -> 'slice' ->> 0)::int, (given -> 'slice' ->> 1)::int), coalesce(boundary.at, now), {boundary values}
    FROM jsonb_array_elements(request -> 'boundaries') AS given, jsonb_populate_record(NULL::ckpt_boundaries, given) AS boundary
    WHERE boundary.kind IS NOT NULL;
  END IF;
  IF request ? 'history' THEN
    INSERT INTO ckpt_events SELECT e.* FROM jsonb_array_elements(request -> 'history') WITH ORDINALITY AS given (fields, revision),
      jsonb_populate_record(NULL::ckpt_events, given.fields || jsonb_build_object('run_pk', run.pk, 'revision', given.revision)) AS e;
  END IF;
  IF request ? 'counter' THEN
    INSERT INTO ckpt_counts (namespace, name, amount) VALUES (run.namespace, request ->> 'counter', 1);
  END IF;
  IF request ? 'fields' THEN
    run := jsonb_populate_record(run, request -> 'fields');
    UPDATE ckpt_runs AS r SET {run fields} WHERE r.pk = run.pk;
  END IF;
  IF request ?| '{taken,given}' THEN
    SELECT coalesce(jsonb_agg(jsonb_build_array(n -> 0, n -> 1, n -> 2, t.due_at, greatest(n -> 4, g -> 3, '0')) ORDER BY place), '[]'), min(t.due_at)
    INTO run.notices, run.notice_at
    FROM jsonb_array_elements(run.notices::jsonb) WITH ORDINALITY AS notice (n, place)
    LEFT JOIN jsonb_array_elements(request -> 'given') AS g ON (g -> 0, g -> 1, g -> 2) = (n -> 0, n -> 1, n -> 2),
    LATERAL (SELECT CASE WHEN jsonb_build_array(n -> 0, n -> 1, n -> 2) IN (SELECT jsonb_array_elements(request -> 'taken'))
      THEN now + (request -> 'grace')::float8 ELSE (n -> 3)::float8 END AS due_at) AS t
    WHERE g -> 3 IS DISTINCT FROM 'null';
  END IF;
  RETURN run;
END $$;

-- Stores a write's own changes, and returns the run with them.
CREATE OR REPLACE FUNCTION ckpt_store_parts(run ckpt_runs, request jsonb, data bytea, now float8)
RETURNS ckpt_runs LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  ending jsonb := request -> 'ending';
  moves jsonb := request -> 'moves';
  stored jsonb := request -> 'values';
  counts jsonb := request -> 'counts';
  one jsonb;
  link ckpt_links;
BEGIN
  IF request ?| '{added,terms,boundaries,history,counter,fields,taken,given}' THEN
    run := ckpt_store_rare_parts(run, request, data, now);
  END IF;
  FOR i IN 0 .. coalesce(jsonb_array_length(moves), 0) - 1 LOOP
    one := moves -> i;
    IF one -> 1 = 'null' THEN
      DELETE FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, one ->> 0);
      CONTINUE;
    END IF;
    link := jsonb_populate_record(NULL::ckpt_links, one -> 1);
    IF one -> 0 = ending -> 'link' THEN
      IF (ending -> 'ran_body')::bool THEN link.finished_at := now; END IF;
      IF link.state = 'QUEUED' THEN
        link := ckpt_queued(
          link, now, (request -> 'grace')::float8, greatest(now + (ending -> 'delay')::float8, (ending ->> 'not_before')::float8));
      END IF;
    END IF;
    UPDATE ckpt_links AS l SET version = l.version + 1, blockers = l.blockers + (one -> 2)::int, {link state}
    WHERE (l.run_pk, l.name) = (run.pk, one ->> 0);
  END LOOP;
  FOR i IN 0 .. coalesce(jsonb_array_length(stored), 0) - 1 LOOP
    one := stored -> i;
    IF NOT request ? 'new' THEN
      DELETE FROM ckpt_values AS v WHERE (v.run_pk, v.link, v.kind) = (run.pk, one ->> 0, one ->> 1);
    END IF;
    CONTINUE WHEN one -> 2 IS NULL;
    INSERT INTO ckpt_values (run_pk, link, kind, part, data)
    VALUES (run.pk, one ->> 0, one ->> 1, 0, substr(data, (one -> 2)::int, (one -> 3)::int));
  END LOOP;
  {usual counts}
  IF counts - '{STARTED,SUCCESS}'::text[] <> '{}' THEN {other counts} END IF;
  IF run.fused::text <> '{}' AND ending IS NOT NULL THEN
    SELECT coalesce(json_object_agg(f.key, f.value), '{}') INTO run.fused FROM json_each_text(run.fused) AS f
    WHERE f.value <> ending ->> 'link';
  END IF;
  RETURN run;
END $$;

-- Applies a write whose preconditions hold, and moves on the links that it releases or wakes. It may claim one of them.
CREATE OR REPLACE FUNCTION ckpt_change_run(
  INOUT run ckpt_runs, request jsonb, data bytea, now float8, OUT reply json, OUT started ckpt_links
) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  grace float8 := request -> 'grace';
  notices jsonb := coalesce(request -> 'notices', '[]');
  event ckpt_events := jsonb_populate_record(NULL::ckpt_events, request -> 'event');
  was_checking bool := run.checks > 0;
  -- First those that are ready, and then a name for each blocker that a link loses.
  names text[] := '{}';
  releases jsonb := request -> 'releases';
  successors jsonb;
  ready int;
  next int := 0;
  name text;
  link ckpt_links;
  due ckpt_links[] := '{}';
  known int;
  claim record;
  changed json;
  claimed json;
  messages json[] := '{}';
BEGIN
  run := ckpt_store_parts(run, request, data, now);
  event.token := request -> 'ending' ->> 'token';

  IF request ? 'ready' THEN names := ARRAY(SELECT jsonb_array_elements_text(request -> 'ready')); END IF;
  IF request ?| '{signal,renewed}' OR (was_checking AND run.checks = 0) THEN
    names := names || ARRAY(
      SELECT l.name::text FROM ckpt_links AS l WHERE l.run_pk = run.pk AND l.state = 'WAITING' AND (
        request -> 'renewed' ? l.needs OR (l.needs IS NOT NULL AND was_checking AND run.checks = 0)
        OR coalesce(request ->> 'signal_link', l.name) = l.name AND request ->> 'signal' = (SELECT b.digest FROM ckpt_boundaries AS b
          WHERE (b.run_pk, b.link, b.name, b.part) = (run.pk, l.name, l.awaits, 0) AND b.kind = 'wait'))
      ORDER BY l.position);
  ELSIF event.state = 'WAITING' THEN
    -- Its signal may have come since the body looked, and woken nothing.
    SELECT l.awaits INTO name FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, event.link);
    SELECT b.digest INTO name FROM ckpt_boundaries AS b WHERE (b.run_pk, b.link, b.name) = (run.pk, event.link, name) AND b.kind = 'wait';
    IF ckpt_has_signal(run.pk, name, event.link) THEN names := array_append(names, event.link::text); END IF;
  END IF;
  ready := cardinality(names);

  LOOP
    FOR i IN 0 .. coalesce(jsonb_array_length(releases), 0) - 1 LOOP
      SELECT l.successors INTO successors FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, releases ->> i);
      FOR j IN 0 .. coalesce(jsonb_array_length(successors), 0) - 1 LOOP names := array_append(names, successors ->> j); END LOOP;
    END LOOP;
    releases := NULL; next := next + 1; name := names[next];
    EXIT WHEN name IS NULL;
    -- A join's row lists all its members, so it is read only by the last of them.
    link := (SELECT l FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, name) AND (next <= ready OR l.blockers = 1) FOR UPDATE);
    IF link.pk IS NULL THEN
      UPDATE ckpt_links AS l SET blockers = l.blockers - 1, version = l.version + 1 WHERE (l.run_pk, l.name) = (run.pk, name);
      CONTINUE;
    ELSIF next > ready THEN
      link.blockers := 0;
    END IF;
    IF link.state = 'PENDING' AND link.ended_member IS NOT NULL THEN
      releases := jsonb_build_array(name);
    ELSIF link.kind = 'join' THEN
      link.state := 'SUCCESS'; releases := jsonb_build_array(name);
      IF link.has_callbacks THEN notices := notices || jsonb_build_array(jsonb_build_array('callbacks', name)); END IF;
    ELSIF link.state = 'PENDING' AND link.unmatched IS NOT NULL THEN
      link.state := 'PARKED'; link.parked_by := 'unmatched'; link.error := link.unmatched;
      run.links_pending := run.links_pending - 1; run.links_parked := run.links_parked + 1;
    ELSIF link.state = 'PENDING' THEN
      link := ckpt_queued(link, now, grace, greatest(now + link.delay, link.not_before)); link.epoch := link.epoch + 1;
      run.links_pending := run.links_pending - 1; run.links_queued := run.links_queued + 1;
    ELSIF link.state = 'WAITING' THEN
      IF link.needs IS NOT NULL THEN link.asked_at := coalesce(link.asked_at, now); END IF;
      link := ckpt_queued(link, now, grace, greatest(now, CASE WHEN link.needs IS NOT NULL THEN link.due_at END));
      link.epoch := link.epoch + 1;
      run.links_waiting := run.links_waiting - 1; run.links_queued := run.links_queued + 1;
    END IF;
    IF link.state = 'QUEUED' AND run.checks > 0 AND link.revisit IS NULL THEN
      link.state := 'WAITING'; link.needs := '#checks'; link.send_at := NULL; link.sent_at := NULL; link.resend_at := NULL;
      run.links_queued := run.links_queued - 1; run.links_waiting := run.links_waiting + 1;
    ELSIF link.state = 'QUEUED' AND link.due_at <= now THEN
      IF cardinality(due) < (request -> 'max_messages')::int THEN due := array_append(due, link); ELSE link.send_at := now; END IF;
    END IF;
    UPDATE ckpt_links AS l SET version = l.version + 1, {link readiness} WHERE l.pk = link.pk;
  END LOOP;

  known := json_array_length(run.notices);
  run := ckpt_revised(run, event, notices, now, grace); changed := to_json(run);
  FOREACH link IN ARRAY due LOOP
    EXIT WHEN run.cancelled OR run.ended_by IS NOT NULL;
    IF request ? 'claim' THEN
      IF link.name = request #>> '{claim,ticket,link}' AND run.size = (request #> '{claim,fused_at}')::int THEN
        claim := ckpt_claim(run, request, now); started := claim.started;
        IF started.pk IS NOT NULL THEN run := claim.run; claimed := claim.reply; CONTINUE; END IF;
      END IF;
    END IF;
    SELECT l.task_id INTO name FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, link.after ->> -1);
    messages := array_append(messages, json_build_array(link, ckpt_inputs(link, (request -> 'inline_limit')::bigint), name));
  END LOOP;
  reply := json_build_array(now, changed, known, messages, claimed);
END $$;

-- Changes the links that still have their version, passing over those that are locked. Returns their keys.
CREATE OR REPLACE FUNCTION ckpt_update_links(request jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
  one jsonb;
  link ckpt_links;
  changed bigint[] := '{}';
BEGIN
  FOR one IN SELECT jsonb_array_elements(request -> 'links') LOOP
    link := (SELECT l FROM ckpt_links AS l WHERE (l.pk, l.version) = ((one -> 0)::bigint, (one -> 1)::bigint) FOR UPDATE SKIP LOCKED);
    CONTINUE WHEN link.pk IS NULL;
    link := jsonb_populate_record(link, one -> 2);
    UPDATE ckpt_links AS l SET version = l.version + 1, {link state} WHERE l.pk = link.pk;
    changed := array_append(changed, link.pk);
  END LOOP;
  RETURN to_json(changed);
END $$;

-- Stores a new run or locks the request's, applies a claim or a write to it, and saves it. The reply is NULL for a refusal.
CREATE OR REPLACE FUNCTION ckpt_on_run(operation text, request jsonb, data bytea, OUT reply json, OUT started ckpt_links)
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  run ckpt_runs;
  now float8;
  done record;
BEGIN
  IF request ? 'new' THEN
    run := jsonb_populate_record(run, request -> 'new');
    IF request ? 'event' THEN run.created_at := date_part('epoch', clock_timestamp()); END IF;
    INSERT INTO ckpt_runs AS r (namespace, {run columns}) VALUES (request ->> 'namespace', {new columns})
    ON CONFLICT DO NOTHING RETURNING r.pk, r.namespace INTO run.pk, run.namespace;
    IF NOT FOUND THEN RETURN; END IF;
    run.listing := '';
    done := ckpt_change_run(run, request, data, run.created_at);
  ELSE
    run := (SELECT r FROM ckpt_runs AS r WHERE {named run} FOR UPDATE);
    now := date_part('epoch', clock_timestamp());
    IF (run.format <= (request -> 'format')::int
        AND (run.pruned IS NULL AND run.damage IS NULL OR request -> 'expect' ? 'pruned')) IS NOT TRUE THEN
      RETURN;
    ELSIF operation = 'claim' THEN
      done := ckpt_claim(run, request, now);
    ELSIF ckpt_may_change(run, request, now) THEN
      done := ckpt_change_run(run, request, data, now);
    ELSE
      RETURN;
    END IF;
  END IF;
  reply := done.reply; started := done.started; run := done.run;
  IF operation <> 'claim' OR started.pk IS NOT NULL THEN
    UPDATE ckpt_runs AS r SET version = r.version + 1, {run progress} WHERE r.pk = run.pk;
  END IF;
END $$;

-- Runs one operation and commits it. A refusal has no reply, and gives the run as its detail, if there is one.
-- The detail of a claim is its inputs. They may be large, so they are read and sent with no lock held.
CREATE OR REPLACE PROCEDURE ckpt_call(operation text, request jsonb, data bytea, INOUT reply text, INOUT detail text)
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  settings text;
  done record;
  started ckpt_links;
BEGIN
  IF current_setting('transaction_isolation') <> 'read committed' THEN
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
  END IF;
  settings := set_config('lock_timeout', request ->> 'lock_ms', true) || {local settings};
  IF operation = 'save boundary' THEN
    reply := ckpt_save_boundary(request, data);
  ELSIF operation = 'update links' THEN
    reply := ckpt_update_links(request);
  ELSE
    done := ckpt_on_run(operation, request, data); reply := done.reply; started := done.started;
  END IF;
  IF reply IS NULL AND NOT request ? 'new' THEN detail := (SELECT to_json(r) FROM ckpt_runs AS r WHERE {named run}); END IF;
  COMMIT;
  IF started.pk IS NOT NULL THEN
    settings := {local settings};
    detail := ckpt_inputs(started, (request -> 'claim_limit')::bigint);
  END IF;
END $$;
