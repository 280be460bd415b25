-- The guarded operations on PostgreSQL. A client calls `ckpt_call` once, so no lock outlasts a round trip.
-- `store/requests.py` words the requests, and `operations.py` has the same steps in Python.
-- Writers of a run lock its row first, and then links. Boundaries and heartbeats lock only links.

-- Writes a link's state.
CREATE OR REPLACE FUNCTION ckpt_save_link(link ckpt_links) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  UPDATE ckpt_links AS l SET version = l.version + 1, {link state} WHERE l.pk = link.pk;
END $$;

-- Returns a link in a new state, with no lease and no timer.
CREATE OR REPLACE FUNCTION ckpt_moved(link ckpt_links, state text) RETURNS ckpt_links LANGUAGE plpgsql AS $$
BEGIN
  link.state := state;
  link.token := NULL; link.holder := NULL; link.lease_until := NULL; link.awaits := NULL; link.needs := NULL;
  link.send_at := NULL; link.sent_at := NULL; link.resend_at := NULL;
  RETURN link;
END $$;

-- Returns a link queued under the epoch that it has.
CREATE OR REPLACE FUNCTION ckpt_queued(link ckpt_links, now float8, grace float8, delay float8, not_before float8)
RETURNS ckpt_links LANGUAGE plpgsql AS $$
BEGIN
  link := ckpt_moved(link, 'QUEUED');
  link.sends := 0; link.send_failures := 0; link.queued_at := now; link.due_at := greatest(now + delay, not_before);
  link.send_at := CASE WHEN link.due_at > now THEN link.due_at ELSE now + grace END;
  RETURN link;
END $$;

-- Returns whether only a rewind or a redo can make a run go on.
CREATE OR REPLACE FUNCTION ckpt_has_ended(run ckpt_runs) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
  RETURN run.state IN ('SUCCESS', 'UNDONE') OR (run.state = 'IGNORED' AND run.links_waiting = 0);
END $$;

-- Writes a run's record, with new notices. With an event, this makes the next revision.
CREATE OR REPLACE FUNCTION ckpt_save_run(run ckpt_runs, event jsonb, notices jsonb, now float8, grace float8)
RETURNS ckpt_runs LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  was text := run.state;
  listed text := run.listing;
  told_of text;
BEGIN
  IF event IS NOT NULL THEN
    run.revision := run.revision + 1; run.updated_at := now;
    run.told := CASE WHEN run.links_failure = 0 THEN '[]' WHEN was = 'FAILURE' THEN run.continuations ELSE run.told END;
    run.state := CASE
      WHEN run.ended_by IS NOT NULL OR 0 = run.links_pending + run.links_queued + run.links_started
        + run.links_waiting + run.links_parked + run.links_failure + run.links_ignored
        THEN CASE WHEN run.undo IS NULL THEN 'SUCCESS' ELSE 'UNDONE' END
      WHEN run.links_started > 0 OR (run.links_queued > 0 AND NOT run.cancelled) THEN 'STARTED'
      WHEN run.blocked > 0 AND run.checks = 0 AND NOT run.cancelled THEN 'WAITING'
      WHEN run.links_parked > 0 THEN 'PARKED' WHEN run.cancelled THEN 'REVOKED'
      WHEN run.links_failure > 0 THEN 'FAILURE' WHEN run.links_ignored > 0 THEN 'IGNORED' ELSE 'WAITING' END;
    IF run.watched AND run.links_started = 0 AND (run.links_queued = 0 OR run.cancelled OR run.ended_by IS NOT NULL) THEN
      notices := notices || '[["idle", ""]]';
    END IF;
    INSERT INTO ckpt_events SELECT * FROM jsonb_populate_record(
      NULL::ckpt_events, event || jsonb_build_object('run_pk', run.pk, 'revision', run.revision, 'at', now));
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
  run.shelf := CASE
    WHEN run.pruned IS NOT NULL THEN CASE run.pruned WHEN 'begun' THEN 'own' END
    WHEN NOT ckpt_has_ended(run) OR run.links_started + run.doubts > 0 OR run.notice_at IS NOT NULL THEN NULL
    WHEN run.retention IS NOT NULL THEN 'own' WHEN run.delivery IS NULL THEN 'run' ELSE 'task' END;
  run.shelved_at := CASE WHEN run.shelf IS NOT NULL
    THEN run.updated_at + CASE WHEN run.pruned IS NULL THEN coalesce(run.retention, 0) ELSE 60 END END;
  run.changed_minute := CASE WHEN floor(run.updated_at / 60) > floor(run.created_at / 60) AND run.pruned IS NULL
    THEN floor(run.updated_at / 60) END;
  IF (listed = 'SUCCESS') <> (run.listing = 'SUCCESS') THEN
    INSERT INTO ckpt_counts (namespace, name, amount)
    VALUES (run.namespace, 'SUCCESS', CASE listed WHEN 'SUCCESS' THEN -1 ELSE 1 END);
  END IF;
  UPDATE ckpt_runs AS r SET version = r.version + 1, {run state} WHERE r.pk = run.pk;
  RETURN run;
END $$;

-- Gives a value in base64, or a join's list of them, and takes its size from `room`. Stops once that is below 0.
CREATE OR REPLACE FUNCTION ckpt_value(run_pk bigint, name text, kind text, INOUT room bigint, OUT value jsonb)
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  size bigint;
  link record;
  member text;
  members jsonb[] := '{}';
BEGIN
  LOOP
    SELECT sum(length(v.data)) INTO size FROM ckpt_values AS v WHERE (v.run_pk, v.link, v.kind) = (run_pk, name, kind);
    EXIT WHEN size IS NOT NULL OR kind <> 'result';
    SELECT l.replaced_by, CASE WHEN l.kind = 'join' THEN CASE WHEN l.immutable THEN '[]' ELSE l.after END END AS members
    INTO link FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run_pk, name);
    IF link.members IS NOT NULL THEN
      FOR member IN SELECT json_array_elements_text(link.members) LOOP
        SELECT * INTO room, value FROM ckpt_value(run_pk, member, kind, room);
        EXIT WHEN room < 0;
        members := array_append(members, value);
      END LOOP;
      value := to_jsonb(members);
      RETURN;
    END IF;
    EXIT WHEN link.replaced_by IS NULL;
    name := link.replaced_by;
  END LOOP;
  room := room - greatest(size, 64);
  SELECT to_jsonb(encode(coalesce(string_agg(v.data, '' ORDER BY v.part), ''), 'base64')) INTO value
  FROM ckpt_values AS v WHERE (v.run_pk, v.link, v.kind) = (run_pk, name, kind) AND room >= 0;
END $$;

-- Returns a link's arguments and then the results before them, or NULL if they come to more than `room` bytes.
CREATE OR REPLACE FUNCTION ckpt_inputs(run_pk bigint, name text, room bigint) RETURNS jsonb LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  kind text;
  source text;
  value jsonb;
  inputs jsonb[];
BEGIN
  SELECT v.kind INTO kind FROM ckpt_values AS v
  WHERE (v.run_pk, v.link) = (run_pk, name) AND v.kind IN ('retry', 'retry keywords') ORDER BY length(v.kind);
  SELECT * INTO room, value FROM ckpt_value(run_pk, name, coalesce(kind, 'call'), room);
  inputs := ARRAY[value];
  FOR source IN SELECT json_array_elements_text(l.after) FROM ckpt_links AS l
    WHERE (l.run_pk, l.name) = (run_pk, name) AND NOT l.immutable AND kind IS DISTINCT FROM 'retry'
  LOOP
    EXIT WHEN room < 0;
    SELECT * INTO room, value FROM ckpt_value(run_pk, source, 'result', room);
    inputs := array_append(inputs, value);
  END LOOP;
  RETURN CASE WHEN room >= 0 THEN to_jsonb(inputs) END;
END $$;

-- Starts an attempt if the ticket is the link's newest and the link is queued. Returns NULL if not.
CREATE OR REPLACE FUNCTION ckpt_claim(run ckpt_runs, request jsonb, now float8) RETURNS jsonb LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  claim jsonb := request -> 'claim';
  ticket jsonb := claim -> 'ticket';
  has_run bool := claim -> 'has_run';
  link ckpt_links;
  is_repeat bool;
  next_link jsonb;
BEGIN
  SELECT * INTO link FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, ticket ->> 'link') FOR UPDATE;
  is_repeat := link.token IS NOT DISTINCT FROM claim ->> 'token';
  IF NOT is_repeat THEN
    IF (link.state, link.epoch, link.task_id)
        IS DISTINCT FROM ('QUEUED', (ticket ->> 'epoch')::numeric, ticket ->> 'task_id')
        OR (NOT has_run AND (run.cancelled OR run.ended_by IS NOT NULL)) THEN
      RETURN NULL;
    END IF;
    IF run.guarded AND link.asked_at IS NULL AND link.revisit IS NULL AND NOT has_run AND now
        - greatest(link.due_at, CASE run.checks WHEN 0 THEN run.checked_at END, 0) >= (claim ->> 'stale_after')::float8 THEN
      RETURN '"late"';
    END IF;
    link := ckpt_moved(link, 'STARTED');
    link.token := claim ->> 'token'; link.holder := claim ->> 'holder'; link.worker := claim ->> 'worker';
    link.crash_limit := claim ->> 'crash_limit'; link.lane := ticket ->> 'lane';
    IF link.revisit IS DISTINCT FROM 'check' THEN
      link.spent := coalesce(link.spent, link.attempts > 0);
      link.redelivered := coalesce(link.redelivered, link.crashes > 0);
      link.park_on_crash := coalesce((claim ->> 'park_on_crash')::bool, link.park_on_crash);
      link.attempts := link.attempts + 1; link.started_at := now; link.finished_at := NULL;
    END IF;
    run.links_queued := run.links_queued - 1; run.links_started := run.links_started + 1;
    run.doubts := run.doubts - (link.doubt IS NOT NULL)::int;
    IF claim ->> 'fused_at' IS NOT NULL THEN
      run.fused := run.fused::jsonb || jsonb_build_object(link.holder, link.name);
    END IF;
    run := ckpt_save_run(run, claim -> 'event' || jsonb_build_object(
      'attempt', link.attempts, 'action', CASE link.revisit WHEN 'check' THEN 'checking' ELSE 'started' END), '[]', now, 0);
  END IF;
  link.lease_until := now + (claim ->> 'lease')::float8;
  PERFORM ckpt_save_link(link);
  IF (ticket -> 'fuse')::bool AND link.successors ->> 1 IS NULL THEN
    SELECT jsonb_build_array(l, encode(v.data, 'base64')) INTO next_link FROM ckpt_links AS l, ckpt_values AS v
    WHERE (l.run_pk, l.name) = (run.pk, link.successors ->> 0) AND l.kind <> 'join' AND l.state = 'PENDING'
      AND (v.run_pk, v.link, v.kind, v.part) = (run.pk, link.successors ->> 0, 'call', 0)
      AND CASE l.kind WHEN 'join' THEN false ELSE l.after ->> 1 IS NULL END
      AND length(v.data) <= (request ->> 'inline_limit')::int;
  END IF;
  RETURN jsonb_build_object('run', run, 'link', link, 'is_repeat', is_repeat, 'next_link', next_link,
    'mark', (SELECT to_jsonb(m) FROM ckpt_restores AS m WHERE m.namespace = run.namespace));
END $$;

-- Stores a running attempt's write. Returns NULL if its token has lost the link, or a later write has come first.
CREATE OR REPLACE FUNCTION ckpt_save_boundary(run ckpt_runs, request jsonb, data bytea) RETURNS jsonb
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  number bigint := request ->> 'number';
  lease float8 := request -> 'lease';
  link ckpt_links;
  boundary ckpt_boundaries;
  mark ckpt_restores;
  halted bool;
  saves bool;
  now float8;
BEGIN
  SELECT * INTO link FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, request ->> 'link') FOR UPDATE;
  IF link.token IS DISTINCT FROM request ->> 'token' OR link.writes < (request -> 'writes')::bigint
      OR link.writes > number THEN
    RETURN NULL;
  END IF;
  now := date_part('epoch', clock_timestamp());
  SELECT r.cancelled OR r.ended_by IS NOT NULL INTO halted FROM ckpt_runs AS r WHERE r.pk = run.pk;
  SELECT * INTO mark FROM ckpt_restores AS m WHERE m.namespace = run.namespace;
  saves := request ->> 'marked_at' IS NULL OR link.writes = number
    OR (NOT (halted AND request #>> '{boundary,state}' = 'open')
      AND (request ->> 'marked_at')::float8 = CASE WHEN mark.is_set THEN mark.at ELSE 0 END);
  IF saves THEN
    link := jsonb_populate_record(link, request -> 'fields');
    IF link.lease_until < now + lease * 0.75 THEN link.lease_until := now + lease; END IF;
    PERFORM ckpt_save_link(link);
  END IF;
  IF saves AND request ->> 'boundary' IS NOT NULL THEN
    boundary := jsonb_populate_record(boundary, request -> 'boundary');
    boundary.run_pk := run.pk; boundary.part := 0; boundary.data := data; boundary.at := coalesce(boundary.at, now);
    boundary.until := coalesce(now + (request ->> 'duration')::float8, boundary.until);
    DELETE FROM ckpt_boundaries AS b WHERE (b.run_pk, b.link, b.name) = (run.pk, boundary.link, boundary.name);
    INSERT INTO ckpt_boundaries SELECT (boundary).*;
  END IF;
  RETURN jsonb_build_object('now', now, 'halted', halted, 'saved', saves, 'mark', CASE WHEN mark.at >= 0 THEN mark END);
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
  guard jsonb;
BEGIN
  IF (request -> 'expect' <> '{}' AND NOT to_jsonb(run) @> (request -> 'expect'))
      OR ((request -> 'if_not_ended')::bool AND ckpt_has_ended(run)) THEN
    RETURN false;
  END IF;
  FOR guard IN SELECT jsonb_array_elements(request -> 'guards') LOOP
    PERFORM FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, guard ->> 0)
      AND jsonb_build_object('state', l.state, 'epoch', l.epoch, 'dropped', l.dropped, 'attempts', l.attempts,
        'writes', l.writes, 'task_id', l.task_id, 'token', l.token, 'spent', l.spent) @> (guard -> 1)
      AND (l.name = request #>> '{ending,link}' AND (request #> '{ending,if_lapsed}')::bool AND l.lease_until > now)
        IS NOT TRUE
    FOR UPDATE;
    IF NOT FOUND THEN RETURN false; END IF;
  END LOOP;
  IF request ->> 'signal' IS NOT NULL THEN
    RETURN NOT ckpt_has_signal(run.pk, request ->> 'signal', request ->> 'signal_link');
  END IF;
  RETURN request -> 'taken' = '[]' OR NOT EXISTS (
    SELECT jsonb_array_elements(request -> 'taken') EXCEPT
    SELECT jsonb_build_array(n -> 0, n -> 1, n -> 2) FROM json_array_elements(run.notices) AS n WHERE (n ->> 3)::float8 <= now);
END $$;

-- Stores a write's own links, terms, values, boundaries and history.
CREATE OR REPLACE FUNCTION ckpt_store_parts(run ckpt_runs, request jsonb, data bytea[], kept bytea[], now float8)
RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  ending jsonb := request -> 'ending';
  one jsonb;
  link ckpt_links;
  blockers int;
BEGIN
  IF request -> 'added' <> '[]' THEN
    INSERT INTO ckpt_links (run_pk, namespace, position, {link columns})
    SELECT run.pk, run.namespace, run.size + l.position, {added columns}
    FROM jsonb_array_elements(request -> 'added') AS added,
      jsonb_populate_record(jsonb_populate_record(NULL::ckpt_links, request -> 'defaults'), added) AS l
    ON CONFLICT (run_pk, name) DO UPDATE SET position = excluded.position, {new plan};
  END IF;
  IF request -> 'terms' <> '[]' THEN
    INSERT INTO ckpt_terms (run_pk, kind, name, namespace, created_at)
    SELECT run.pk, term ->> 0, term ->> 1, run.namespace, run.created_at FROM jsonb_array_elements(request -> 'terms') AS term
    ON CONFLICT DO NOTHING;
  END IF;
  FOR one IN SELECT jsonb_array_elements(request -> 'moves') LOOP
    SELECT * INTO link FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, one ->> 0);
    IF one ->> 2 IS NULL THEN
      DELETE FROM ckpt_links AS l WHERE l.pk = link.pk;
      CONTINUE;
    END IF;
    blockers := link.blockers + (one -> 2)::int;
    link := jsonb_populate_record(link, one -> 1);
    link.blockers := blockers;
    IF link.name = ending ->> 'link' THEN
      IF (ending -> 'ran_body')::bool THEN link.finished_at := now; END IF;
      IF link.state = 'QUEUED' THEN
        link := ckpt_queued(
          link, now, (request -> 'grace')::float8, (ending -> 'delay')::float8, (ending ->> 'not_before')::float8);
      END IF;
    END IF;
    PERFORM ckpt_save_link(link);
  END LOOP;
  FOR one IN SELECT jsonb_array_elements(request -> 'values') WHERE request ->> 'new' IS NULL LOOP
    DELETE FROM ckpt_values AS v WHERE (v.run_pk, v.link, v.kind) = (run.pk, one ->> 0, one ->> 1);
  END LOOP;
  INSERT INTO ckpt_values (run_pk, link, kind, part, data) SELECT run.pk, v.key ->> 0, v.key ->> 1, 0, v.data
  FROM ROWS FROM (jsonb_array_elements(request -> 'values'), unnest(data)) AS v (key, data) WHERE v.data IS NOT NULL;
  IF request -> 'boundaries' <> '[]' THEN
    FOR one IN SELECT jsonb_array_elements(request -> 'boundaries') WHERE request ->> 'new' IS NULL LOOP
      DELETE FROM ckpt_boundaries AS b WHERE (b.run_pk, b.link, b.name) = (run.pk, one ->> 'link', one ->> 'name');
    END LOOP;
    INSERT INTO ckpt_boundaries (run_pk, part, data, at, {boundary columns})
    SELECT run.pk, 0, given.data, coalesce(b.at, now), {given columns}
    FROM ROWS FROM (jsonb_array_elements(request -> 'boundaries'), unnest(kept)) AS given (fields, data),
      jsonb_populate_record(NULL::ckpt_boundaries, given.fields) AS b
    WHERE b.kind IS NOT NULL;
  END IF;
  IF request -> 'history' <> '[]' THEN
    INSERT INTO ckpt_events SELECT e.* FROM jsonb_array_elements(request -> 'history') WITH ORDINALITY AS given (fields, revision),
      jsonb_populate_record(NULL::ckpt_events, given.fields || jsonb_build_object('run_pk', run.pk, 'revision', given.revision)) AS e;
  END IF;
END $$;

-- Applies a write whose preconditions hold, and moves on the links that it releases or wakes.
CREATE OR REPLACE FUNCTION ckpt_change_run(run ckpt_runs, request jsonb, data bytea[], kept bytea[], now float8)
RETURNS jsonb LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  grace float8 := request -> 'grace';
  notices jsonb := request -> 'notices';
  event jsonb := nullif(request -> 'event', 'null') || jsonb_build_object('token', request #> '{ending,token}');
  ended text := request #>> '{ending,link}';
  was_checking bool := run.checks > 0;
  max_messages int := request -> 'max_messages';
  committed text[] := ARRAY(SELECT jsonb_array_elements_text(request -> 'releases'));
  ready text[] := ARRAY(SELECT jsonb_array_elements_text(request -> 'ready'));
  next int := 1;
  name text;
  blockers int;
  link ckpt_links;
  due ckpt_links[] := '{}';
  known int;
  claimed jsonb;
  messages jsonb[] := '{}';
BEGIN
  PERFORM ckpt_store_parts(run, request, data, kept, now);
  run := jsonb_populate_record(run, request -> 'fields');
  run.size := run.size + (request -> 'positions')::int;
  {add counts}
  IF ended IS NOT NULL AND run.fused::text <> '{}' THEN
    SELECT coalesce(json_object_agg(f.key, f.value), '{}') INTO run.fused FROM json_each_text(run.fused) AS f WHERE f.value <> ended;
  END IF;
  IF request -> 'taken' <> '[]' OR request -> 'given' <> '[]' THEN
    SELECT coalesce(jsonb_agg(jsonb_build_array(n -> 0, n -> 1, n -> 2, t.due_at, greatest(n -> 4, g -> 3, '0')) ORDER BY place), '[]'), min(t.due_at)
    INTO run.notices, run.notice_at
    FROM jsonb_array_elements(run.notices::jsonb) WITH ORDINALITY AS stored (n, place)
    LEFT JOIN jsonb_array_elements(request -> 'given') AS g ON (g -> 0, g -> 1, g -> 2) = (n -> 0, n -> 1, n -> 2),
    LATERAL (SELECT CASE WHEN jsonb_build_array(n -> 0, n -> 1, n -> 2) IN (SELECT jsonb_array_elements(request -> 'taken'))
      THEN now + grace ELSE (n -> 3)::float8 END AS due_at) AS t
    WHERE g -> 3 IS DISTINCT FROM 'null';
  END IF;
  IF request ->> 'counter' IS NOT NULL THEN
    INSERT INTO ckpt_counts (namespace, name, amount) VALUES (run.namespace, request ->> 'counter', 1);
  END IF;

  IF request ->> 'signal' IS NOT NULL OR request -> 'renewed' <> '[]' OR (was_checking AND run.checks = 0) THEN
    ready := ready || ARRAY(
      SELECT l.name::text FROM ckpt_links AS l WHERE l.run_pk = run.pk AND l.state = 'WAITING' AND (
        request -> 'renewed' ? l.needs OR (l.needs IS NOT NULL AND was_checking AND run.checks = 0)
        OR coalesce(request ->> 'signal_link', l.name) = l.name AND request ->> 'signal' = (SELECT b.digest FROM ckpt_boundaries AS b
          WHERE (b.run_pk, b.link, b.name, b.part) = (run.pk, l.name, l.awaits, 0) AND b.kind = 'wait'))
      ORDER BY l.position);
  ELSIF event ->> 'state' = 'WAITING' THEN
    -- Its signal may have come since the body looked, and woken nothing.
    SELECT l.awaits INTO name FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, ended);
    SELECT b.digest INTO name FROM ckpt_boundaries AS b WHERE (b.run_pk, b.link, b.name) = (run.pk, ended, name) AND b.kind = 'wait';
    IF ckpt_has_signal(run.pk, name, ended) THEN ready := ready || ended; END IF;
  END IF;

  LOOP
    FOREACH name IN ARRAY committed LOOP
      FOR name IN SELECT json_array_elements_text(l.successors) FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, name) LOOP
        UPDATE ckpt_links AS l SET blockers = l.blockers - 1, version = l.version + 1
        WHERE (l.run_pk, l.name) = (run.pk, name) RETURNING l.blockers INTO blockers;
        IF blockers = 0 THEN ready := array_append(ready, name); END IF;
      END LOOP;
    END LOOP;
    committed := '{}';
    EXIT WHEN next > cardinality(ready);
    name := ready[next]; next := next + 1;
    SELECT * INTO link FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, name) FOR UPDATE;
    IF link.state = 'PENDING' AND link.ended_member IS NOT NULL THEN
      committed := ARRAY[name];
    ELSIF link.kind = 'join' THEN
      link.state := 'SUCCESS'; committed := ARRAY[name];
      IF link.has_callbacks THEN notices := notices || jsonb_build_array(jsonb_build_array('callbacks', name)); END IF;
    ELSIF link.state = 'PENDING' AND link.unmatched IS NOT NULL THEN
      link.state := 'PARKED'; link.parked_by := 'unmatched'; link.error := link.unmatched;
      run.links_pending := run.links_pending - 1; run.links_parked := run.links_parked + 1;
    ELSIF link.state = 'PENDING' THEN
      link := ckpt_queued(link, now, grace, link.delay, link.not_before); link.epoch := link.epoch + 1;
      run.links_pending := run.links_pending - 1; run.links_queued := run.links_queued + 1;
    ELSIF link.state = 'WAITING' THEN
      IF link.needs IS NOT NULL THEN link.asked_at := coalesce(link.asked_at, now); END IF;
      link := ckpt_queued(link, now, grace, 0, CASE WHEN link.needs IS NOT NULL THEN link.due_at END);
      link.epoch := link.epoch + 1;
      run.links_waiting := run.links_waiting - 1; run.links_queued := run.links_queued + 1;
    END IF;
    IF link.state = 'QUEUED' AND run.checks > 0 AND link.revisit IS NULL THEN
      link := ckpt_moved(link, 'WAITING'); link.needs := '#checks';
      run.links_queued := run.links_queued - 1; run.links_waiting := run.links_waiting + 1;
    ELSIF link.state = 'QUEUED' AND link.due_at <= now THEN
      IF cardinality(due) < max_messages THEN due := array_append(due, link); ELSE link.send_at := now; END IF;
    END IF;
    PERFORM ckpt_save_link(link);
  END LOOP;

  known := json_array_length(run.notices);
  run := ckpt_save_run(run, event, notices, now, grace);
  FOREACH link IN ARRAY due LOOP
    EXIT WHEN run.cancelled OR run.ended_by IS NOT NULL;
    IF link.name = request #>> '{claim,ticket,link}' AND run.size = (request #> '{claim,fused_at}')::int THEN
      claimed := nullif(ckpt_claim(run, request, now), '"late"');
      CONTINUE WHEN claimed IS NOT NULL;
    END IF;
    messages := array_append(messages, jsonb_build_array(
      link, ckpt_inputs(run.pk, link.name, (request -> 'inline_limit')::bigint),
      (SELECT l.task_id FROM ckpt_links AS l WHERE (l.run_pk, l.name) = (run.pk, link.after ->> -1))));
  END LOOP;
  RETURN jsonb_build_object('now', now, 'run', run, 'known', known, 'messages', messages, 'claimed', claimed);
END $$;

-- Changes the links that still have their version, passing over those that are locked. Returns their keys.
CREATE OR REPLACE FUNCTION ckpt_update_links(request jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  one jsonb;
  link ckpt_links;
  changed bigint[] := '{}';
BEGIN
  FOR one IN SELECT jsonb_array_elements(request -> 'links') LOOP
    SELECT * INTO link FROM ckpt_links AS l WHERE (l.pk, l.version) = ((one -> 0)::bigint, (one -> 1)::bigint)
    FOR UPDATE SKIP LOCKED;
    CONTINUE WHEN NOT FOUND;
    PERFORM ckpt_save_link(jsonb_populate_record(link, one -> 2));
    changed := array_append(changed, link.pk);
  END LOOP;
  RETURN jsonb_build_object('changed', changed);
END $$;

-- Finds the request's run, and applies an operation to it. A refusal gives the run, if there is one.
CREATE OR REPLACE FUNCTION ckpt_operate(operation text, request jsonb, data bytea[], kept bytea[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
  run ckpt_runs;
  reply jsonb;
  now float8;
BEGIN
  IF operation = 'update links' THEN
    RETURN ckpt_update_links(request);
  ELSIF request ->> 'new' IS NOT NULL THEN
    run := jsonb_populate_record(run, request -> 'new');
    IF request ->> 'event' IS NOT NULL THEN run.created_at := date_part('epoch', clock_timestamp()); END IF;
    INSERT INTO ckpt_runs AS r (namespace, {run columns}) SELECT request ->> 'namespace', {new columns}
    ON CONFLICT DO NOTHING RETURNING r.* INTO run;
    IF NOT FOUND THEN RETURN '{"refused": null}'; END IF;
    run.listing := '';
    RETURN ckpt_change_run(run, request, data, kept, run.created_at);
  END IF;
  -- Unlike =, this keeps the planner from reading a whole namespace by another index while it believes the table empty.
  SELECT * INTO run FROM ckpt_runs AS r WHERE r.id = request ->> 'run' AND r.namespace IS NOT DISTINCT FROM request ->> 'namespace';
  IF operation <> 'save boundary' THEN
    SELECT * INTO run FROM ckpt_runs AS r WHERE r.pk = run.pk FOR UPDATE;
  END IF;
  now := date_part('epoch', clock_timestamp());
  IF run.format <= (request -> 'format')::int AND (run.pruned IS NULL AND run.damage IS NULL OR request -> 'expect' ? 'pruned') THEN
    IF operation = 'save boundary' THEN
      reply := ckpt_save_boundary(run, request, data[1]);
    ELSIF operation = 'claim' THEN
      reply := ckpt_claim(run, request, now);
      IF reply IS NOT NULL THEN reply := jsonb_build_object('claimed', reply); END IF;
    ELSIF ckpt_may_change(run, request, now) THEN
      reply := ckpt_change_run(run, request, data, kept, now);
    END IF;
  END IF;
  RETURN coalesce(reply, jsonb_build_object('refused', CASE WHEN run.pk IS NOT NULL THEN run END));
END $$;

-- Runs one operation and commits it. A claim's inputs may be large, so they are read and sent with no lock held.
CREATE OR REPLACE PROCEDURE ckpt_call(operation text, request jsonb, data bytea[], kept bytea[], INOUT reply jsonb)
LANGUAGE plpgsql AS $$
DECLARE
  settings text;
BEGIN
  IF current_setting('transaction_isolation') <> 'read committed' THEN
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
  END IF;
  settings := set_config('lock_timeout', request ->> 'lock_ms', true) || {local settings};
  reply := ckpt_operate(operation, request, data, kept);
  COMMIT;
  IF reply #> '{claimed,link}' IS NOT NULL THEN
    settings := {local settings};
    reply := jsonb_set(reply, '{claimed,inputs}', coalesce(ckpt_inputs(
      (reply #> '{claimed,run,pk}')::bigint, reply #>> '{claimed,link,name}', (request -> 'claim_limit')::bigint), 'null'));
  END IF;
END $$;
