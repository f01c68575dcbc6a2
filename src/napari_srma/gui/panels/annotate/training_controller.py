"""Training on the study's annotations, and offering the new model."""

from napari_srma.core.progress import Progress
from napari_srma.gui.state.candidate import CandidateController, CandidateModel
from napari_srma.gui.state.formatting import format_class_name, join_sentences
from napari_srma.gui.state.study_link import wait_for_writes


class TrainingController(CandidateController):
    kind = "annotated"

    def start_job(self, model: str) -> None:
        link = self.session.study_link

        def run_task(progress: Progress) -> tuple[CandidateModel, str]:
            from napari_srma.workflows.annotations.train import train_on_annotations

            wait_for_writes()
            training = train_on_annotations(link.get_study(), model=model, progress=progress)
            score_rows = [
                [
                    format_class_name(label, training.classes),
                    str(scores.slide_count),
                    f"{scores.old_dice:.2f}",
                    f"{scores.new_dice:.2f}",
                ]
                for label, scores in training.scores.items()
            ]
            candidate = CandidateModel(
                original_model=model, review=training.review, score_rows=score_rows
            )
            training.save_model(candidate.path, keep_anyway=True)
            count = len(training.slide_names)
            summary = f"Trained on {count} {'slide' if count == 1 else 'slides'}."
            return candidate, join_sentences(summary, *training.notes)

        def offer_candidate(reply: tuple[CandidateModel, str]) -> None:
            self.job.set_status(reply[1])
            self.add_candidate(reply[0])

        self.job.submit_request(run_task, offer_candidate)
