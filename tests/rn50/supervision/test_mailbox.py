import threading

from rn50.supervision.messages import Mailbox


def test_no_safe_point_slips_by_a_recall_uncounted():
    mailbox, done, taken, counted = Mailbox(), threading.Event(), [], 0

    def work():
        while not done.is_set():
            taken.append(mailbox.take_pass())

    (worker := threading.Thread(target=work)).start()
    while counted < 2000:
        mailbox.issue_passes()
        counted += mailbox.recall_passes()
    done.set()
    worker.join()
    assert sum(taken) == counted


def test_the_latest_phase_is_read_and_a_pile_of_them_wakes_the_supervisor():
    mailbox = Mailbox()
    assert mailbox.latest_phase() is None
    last = next(step for step in range(1000) if mailbox.post_phase("training", step))
    assert (last > 100, mailbox.latest_phase()) == (True, ["training", last])
    assert mailbox.latest_phase() is None
